// One lane of `clamp(round(value * multiplier / 2^shift) + zero)`. It takes five cycles.
module fewmul_requantiser
  import fewmul_types::*;
#(
    parameter int WIDTH = 32
) (
    input  logic                    clk,
    input  logic                    enable,
    input  logic signed [WIDTH-1:0] value,
    input  logic        [     15:0] multiplier,
    input  logic        [      5:0] shift,
    input  stage_t                  stage,
    output logic        [      7:0] result
);
  logic signed [WIDTH+15:0] product;
  logic [5:0] later_shift;

  always_ff @(posedge clk) begin
    if (enable) begin
      product <= (WIDTH + 16)'(value) * (WIDTH + 16)'($signed({1'b0, multiplier}));
      later_shift <= shift;
    end
  end

  fewmul_rounder #(WIDTH + 16) rounder (.value(product), .shift(later_shift), .*);
endmodule

// One lane of `clamp(round(value / 2^shift) + zero)`. It takes three cycles.
module fewmul_rounder
  import fewmul_types::*;
#(
    parameter int WIDTH = 32
) (
    input  logic                    clk,
    input  logic                    enable,
    input  logic signed [WIDTH-1:0] value,
    input  logic        [      5:0] shift,
    input  stage_t                  stage,
    output logic        [      7:0] result
);
  // The halves that are kept. Anything larger is clamped whatever the zero point is.
  localparam int KEPT = 11;

  logic signed [KEPT-1:0] halves, rounded;
  // Something was left over below the halves, so the value is no tie.
  logic is_inexact;

  wire signed [WIDTH:0] doubled = {value, 1'b0};
  wire is_negative = value[WIDTH-1];
  wire [WIDTH:0] kept = {(WIDTH + 1) {1'b1}} << shift;
  wire overflows = ((is_negative ? ~doubled : doubled) & kept << (KEPT - 1)) != 0;
  wire goes_up = halves[0] && (is_inexact || halves[1] || stage.halves_up);

  always_ff @(posedge clk) begin
    if (enable) begin
      halves <= overflows ? {is_negative, {(KEPT - 1) {!is_negative}}} : KEPT'(doubled >>> shift);
      is_inexact <= (doubled & ~kept) != 0;
      rounded <= (halves >>> 1) + KEPT'(stage.zero) + $signed(KEPT'(goes_up));
      result <= rounded < KEPT'(stage.low) ? stage.low : rounded > KEPT'(stage.high) ? stage.high : rounded[7:0];
    end
  end
endmodule

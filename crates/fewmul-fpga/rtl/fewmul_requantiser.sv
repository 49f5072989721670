// One lane of `clamp(round(value * multiplier / 2^shift) + zero)`, with halves rounded up. It takes four cycles.
module fewmul_requantiser #(
    parameter int WIDTH = 32
) (
    input  logic                    clk,
    input  logic                    enable,
    input  logic signed [WIDTH-1:0] value,
    input  logic        [     15:0] multiplier,
    input  logic        [      5:0] shift,
    // These stay for a whole instruction.
    input  logic signed [      7:0] zero,
    input  logic signed [      7:0] low,
    input  logic signed [      7:0] high,
    output logic        [      7:0] result
);
  // The halves that are kept. Anything larger is clamped whatever the zero point is.
  localparam int KEPT = 11;

  logic signed [WIDTH+15:0] product;
  logic [5:0] later_shift;
  logic signed [KEPT-1:0] halves, rounded;

  wire signed [WIDTH+16:0] doubled = {product, 1'b0};
  wire is_negative = product[WIDTH+15];
  wire [WIDTH+16:0] beyond = {(WIDTH + 17) {1'b1}} << (KEPT - 1) << later_shift;
  wire overflows = ((is_negative ? ~doubled : doubled) & beyond) != 0;

  always_ff @(posedge clk) begin
    if (enable) begin
      product <= (WIDTH + 16)'(value) * (WIDTH + 16)'($signed({1'b0, multiplier}));
      later_shift <= shift;
      halves <= overflows ? {is_negative, {(KEPT - 1) {!is_negative}}} : KEPT'(doubled >>> later_shift);
      rounded <= (halves >>> 1) + KEPT'(zero) + $signed(KEPT'(halves[0]));
      result <= rounded < KEPT'(low) ? low : rounded > KEPT'(high) ? high : rounded[7:0];
    end
  end
endmodule

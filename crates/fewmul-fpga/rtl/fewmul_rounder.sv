// One lane of `clamp(round(value / 2^shift) + zero)`. It takes four cycles.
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

  // The value in halves is shifted by 16s, 4s and 1s. Each of these keeps only what the later ones can reach.
  logic signed [KEPT+14:0] next_coarse, coarse;
  logic signed [KEPT+2:0] middle;
  logic signed [KEPT-1:0] fine, halves, rounded;
  logic [2:0] drops, overflows;
  logic [3:0] later_shift;
  // A value is inexact if something is left over below its halves, so that it is no tie.
  logic is_negative, was_inexact, has_overflowed, is_inexact;

  fewmul_shifter #(WIDTH + 1, KEPT + 15, 16) by_16s ({value, 1'b0}, shift[5:4], next_coarse, drops[0], overflows[0]);
  fewmul_shifter #(KEPT + 15, KEPT + 3, 4) by_4s (coarse, later_shift[3:2], middle, drops[1], overflows[1]);
  fewmul_shifter #(KEPT + 3, KEPT, 1) by_1s (middle, later_shift[1:0], fine, drops[2], overflows[2]);

  wire goes_up = halves[0] && (is_inexact || halves[1] || stage.halves_up);

  always_ff @(posedge clk) begin
    if (enable) begin
      {coarse, later_shift, is_negative} <= {next_coarse, shift[3:0], value[WIDTH-1]};
      {was_inexact, has_overflowed} <= {drops[0], overflows[0]};
      halves <= has_overflowed || overflows[2:1] != 0 ? {is_negative, {(KEPT - 1) {!is_negative}}} : fine;
      is_inexact <= was_inexact || drops[2:1] != 0;
      rounded <= (halves >>> 1) + KEPT'(stage.zero) + $signed(KEPT'(goes_up));
      result <= rounded < KEPT'(stage.low) ? stage.low : rounded > KEPT'(stage.high) ? stage.high : rounded[7:0];
    end
  end
endmodule

// A value that is linear in the plane, the row and the line, kept up by additions.
module fewmul_stepper
  import fewmul_types::*;
#(
    parameter int WIDTH = $bits(place_t)
) (
    input  logic             clk,
    input  move_t            move,
    input  logic [WIDTH-1:0] first,
    input  logic [WIDTH-1:0] plane_pitch,
    input  logic [WIDTH-1:0] row_pitch,
    input  logic [WIDTH-1:0] line_pitch,
    output logic [WIDTH-1:0] value
);
  logic [WIDTH-1:0] plane_start, row_start;

  always_ff @(posedge clk) begin
    if (move.start) {plane_start, row_start, value} <= {3{first}};
    else if (move.advance) begin
      if (move.plane_ends) {plane_start, row_start, value} <= {3{plane_start + plane_pitch}};
      else if (move.row_ends) {row_start, value} <= {2{row_start + row_pitch}};
      else value <= value + line_pitch;
    end
  end
endmodule

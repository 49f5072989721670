// Goes through the lines of a target. It starts a cycle after `start`, in which products are formed.
module fewmul_line_walker
  import fewmul_isa::*;
  import fewmul_types::*;
(
    input  logic    clk,
    input  logic    clear,
    input  logic    start,
    input  target_t target,
    input  logic    advance,
    output logic    active,
    output move_t   move,
    output logic    all_ends,
    output span_t   span
);
  logic [19:0] planes_left, rows_left, columns_left;
  logic is_starting, row_ends;
  place_t line_pitch, place;
  logic [PIXELS-1:0] mask;

  wire plane_ends = row_ends && rows_left == 1;
  wire [19:0] next_columns = is_starting || row_ends ? target.columns : columns_left - 20'(target.pixels);
  wire unused_bounds = ^{target.low, target.high};
  assign all_ends = plane_ends && planes_left == 1;
  assign move = '{start: is_starting, advance: advance, row_ends: row_ends, plane_ends: plane_ends};
  assign span = '{mask: mask, first: place, stride: target.column_pitch};
  assign mask = ~({PIXELS{1'b1}} << (row_ends ? columns_left[4:0] : target.pixels));

  always_ff @(posedge clk) begin
    is_starting <= start;
    line_pitch  <= place_t'(13'(target.pixels) * 13'(target.column_pitch));
    if (is_starting || advance) begin
      columns_left <= next_columns;
      row_ends <= next_columns <= 20'(target.pixels);
    end
    if (is_starting) {active, planes_left, rows_left} <= {1'b1, target.planes, target.rows};
    else if (advance) begin
      active <= !all_ends;
      if (plane_ends) {planes_left, rows_left} <= {planes_left - 1'b1, target.rows};
      else if (row_ends) rows_left <= rows_left - 1'b1;
    end
    if (clear) {is_starting, active} <= '0;
  end

  fewmul_stepper places (
      .clk,
      .move,
      .first(place_t'(target.target)),
      .plane_pitch(place_t'(target.plane_pitch)),
      .row_pitch(place_t'(target.row_pitch)),
      .line_pitch,
      .value(place)
  );
endmodule

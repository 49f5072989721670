// Goes through the taps of each line of CONV or POOL, and puts the padding into what is read.
module fewmul_window_walker
  import fewmul_isa::*;
  import fewmul_types::*;
#(
    // The pixels that are read at once.
    parameter int WORDS = PIXELS
) (
    input  logic              clk,
    input  logic              clear,
    input  logic              start,
    input  target_t           target,
    input  window_t           window,
    // The planes that a line sums, and how far the next plane of results has its first from this one's.
    input  logic [      19:0] depth,
    input  place_t            plane_pitch,
    // The next tap, which stays until it is read.
    output step_t             step,
    output span_t             span,
    input  logic              is_read,
    // The feature buffer's answer, and a cycle later that tap and its values.
    input  word_t [WORDS-1:0] line,
    output step_t             arrived,
    output word_t [WORDS-1:0] taps
);
  // Wide enough that a position before the map, read as unsigned, lies beyond its end.
  typedef logic [22:0] position_t;

  logic active, all_ends, line_starts;
  move_t move;
  span_t target_span;
  logic [11:0] rows_left, columns_left;
  logic [19:0] planes_left;
  // The line's first tap, and the current one's distance from it.
  position_t y, x, down, across, tap_y, tap_x;
  place_t origin, plane_offset, row_offset;
  place_t top_offset, row_pitch, tap_pitch;
  logic [12:0] line_pitch;
  logic [WORDS-1:0] is_inside, was_inside;
  logic [READ_LATENCY:0] arriving;
  step_t delayed;

  wire advances = active && (!step.valid || is_read);
  wire row_ends = columns_left == 1;
  wire plane_ends = row_ends && rows_left == 1;
  wire line_ends = plane_ends && planes_left == 1;
  wire place_t width = place_t'(window.width);
  wire unused_zero = ^window.zero;

  fewmul_line_walker lines (
      .clk,
      .clear,
      .start,
      .target,
      .advance(advances && line_ends),
      .active,
      .move,
      .all_ends,
      .span(target_span)
  );

  always_ff @(posedge clk) begin
    top_offset <= place_t'(window.top) * width;
    row_pitch  <= place_t'(window.stride_y) * width;
    tap_pitch  <= place_t'(window.dilation_y) * width;
    line_pitch <= 13'(target.pixels) * 13'(window.stride_x);
  end

  fewmul_stepper origins (
      .clk,
      .move,
      .first(place_t'(window.source) + top_offset + place_t'(window.left)),
      .plane_pitch,
      .row_pitch,
      .line_pitch(place_t'(line_pitch)),
      .value(origin)
  );

  fewmul_stepper #($bits(position_t)) ys (
      .clk,
      .move,
      .first(position_t'(window.top)),
      .plane_pitch('0),
      .row_pitch(position_t'(window.stride_y)),
      .line_pitch('0),
      .value(y)
  );

  fewmul_stepper #($bits(position_t)) xs (
      .clk,
      .move,
      .first(position_t'(window.left)),
      .plane_pitch('0),
      .row_pitch('0),
      .line_pitch(position_t'(line_pitch)),
      .value(x)
  );

  always_ff @(posedge clk) begin
    if (move.start || advances) begin
      line_starts <= move.start || line_ends;
      if (move.start || row_ends) {columns_left, across} <= {window.kernel_x, position_t'(0)};
      else {columns_left, across} <= {columns_left - 1'b1, across + position_t'(window.dilation_x)};

      if (move.start || plane_ends) {rows_left, down, row_offset} <= {window.kernel_y, position_t'(0), place_t'(0)};
      else if (row_ends) begin
        rows_left <= rows_left - 1'b1;
        down <= down + position_t'(window.dilation_y);
        row_offset <= row_offset + tap_pitch;
      end

      if (move.start || line_ends) {planes_left, plane_offset} <= {depth, place_t'(0)};
      else if (plane_ends) begin
        planes_left  <= planes_left - 1'b1;
        plane_offset <= plane_offset + place_t'(window.source_pitch);
      end
    end
  end

  always_ff @(posedge clk) begin
    if (is_read) step.valid <= 1'b0;
    if (advances) begin
      step <= '{
          valid: 1'b1,
          line_starts: line_starts,
          line_ends: line_ends,
          plane_ends: line_ends && move.plane_ends,
          all_ends: line_ends && all_ends,
          target: target_span
      };
      span <= '{
          mask: target_span.mask,
          first: origin + plane_offset + row_offset + place_t'(across),
          stride: window.stride_x
      };
      {tap_y, tap_x} <= {y + down, x + across};
    end
    arriving <= {arriving[READ_LATENCY-1:0], is_read};
    if (clear) {step.valid, arriving} <= '0;
  end

  for (genvar pixel = 0; pixel < WORDS; pixel++) begin : g_pixel
    logic is_row;
    position_t column;

    always_ff @(posedge clk) begin
      is_row <= tap_y < position_t'(window.height);
      column <= tap_x + position_t'(multiple(window.stride_x, 5'(pixel)));
      is_inside[pixel] <= is_row && column < position_t'(window.width);
      taps[pixel] <= was_inside[pixel] ? line[pixel] : {CHANNELS{window.pad}};
    end
  end

  fewmul_delay #(WORDS, READ_LATENCY - 2) inside_delay (clk, is_inside, was_inside);
  fewmul_delay #($bits(step_t), READ_LATENCY + 1) step_delay (clk, step, delayed);

  always_comb begin
    arrived = delayed;
    arrived.valid = arriving[READ_LATENCY];
  end
endmodule

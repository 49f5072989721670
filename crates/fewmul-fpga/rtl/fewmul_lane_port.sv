// The shared port as POOL and ELTWISE use it. Their pipelines cannot stall, so results wait here for the
// port, and operands are read only while there is room for what they will give.
module fewmul_lane_port
  import fewmul_isa::*;
  import fewmul_types::*;
(
    input  logic               clk,
    input  logic               clear,
    input  logic               wants_read,
    input  span_t              read_span,
    // This read is the last of a line.
    input  logic               line_ends,
    output logic               is_read,
    input  logic               is_made,
    input  logic               made_is_last,
    input  span_t              made_span,
    input  logic [8*LANES-1:0] made,
    output logic               finished,
    output request_t           request,
    output line_t              results,
    input  logic               granted
);
  localparam int DEPTH = 8;

  logic [$clog2(DEPTH):0] promised, count;
  logic [8*LANES-1:0] head;
  span_t head_span;
  logic is_last;

  wire writes = count != 0;
  wire is_written = granted && writes;
  wire promises = is_read && line_ends;
  assign is_read = granted && !writes;
  assign results = $bits(line_t)'(head);
  assign request = '{
          valid: writes || wants_read && !promised[$clog2(DEPTH)],
          writes: writes,
          span: writes ? head_span : read_span
      };

  fewmul_fifo #(8 * LANES + $bits(span_t) + 1, DEPTH) lines (
      .clk,
      .clear,
      .push(is_made),
      .pushed({made_is_last, made_span, made}),
      .pop(is_written),
      .head({is_last, head_span, head}),
      .count
  );

  always_ff @(posedge clk) begin
    finished <= is_written && is_last;
    if (promises != is_written) promised <= promises ? promised + 1'b1 : promised - 1'b1;
    if (clear) {finished, promised} <= '0;
  end
endmodule

// SAVE's other end: reads the lines of each open burst ahead, and hands them out word by word.
module fewmul_save
  import fewmul_isa::*;
  import fewmul_types::*;
(
    input  logic     clk,
    input  logic     clear,
    output logic     burst_ready,
    input  logic     burst_taken,
    input  length_t  burst_length,
    input  place_t   burst_place,
    output request_t request,
    input  logic     granted,
    input  line_t    line,
    output logic     word_valid,
    output word_t    word,
    input  logic     word_taken
);
  localparam int DEPTH = 8;

  length_t unread;
  place_t place;
  logic [$clog2(DEPTH):0] promised, count;
  logic [$clog2(PIXELS)-1:0] arriving_last, last, pixel;
  logic [READ_LATENCY-1:0] arriving;
  line_t head;

  wire length_t words = unread > length_t'(PIXELS) ? length_t'(PIXELS) : unread;
  wire pop = word_taken && pixel == last;
  assign burst_ready = unread == 0;
  assign word_valid = count != 0;
  assign word = head[pixel];
  // Words past the burst's end are read too, and dropped.
  assign request = '{
          valid: unread != 0 && !promised[$clog2(DEPTH)],
          writes: 1'b0,
          span: '{mask: '1, first: place, stride: 8'd1}
      };

  fewmul_delay #($clog2(PIXELS), READ_LATENCY) last_delay (clk, $clog2(PIXELS)'(words - 1'b1), arriving_last);

  fewmul_fifo #($bits(line_t) + $clog2(PIXELS), DEPTH) lines (
      .clk,
      .clear,
      .push(arriving[READ_LATENCY-1]),
      .pushed({arriving_last, line}),
      .pop,
      .head({last, head}),
      .count
  );

  always_ff @(posedge clk) begin
    arriving <= READ_LATENCY'({arriving, granted});
    if (burst_taken) {unread, place} <= {burst_length, burst_place};
    if (granted) {unread, place} <= {unread - words, place + place_t'(PIXELS)};
    if (granted != pop) promised <= granted ? promised + 1'b1 : promised - 1'b1;
    if (word_taken) pixel <= pop ? '0 : pixel + 1'b1;
    if (clear) {arriving, unread, promised, pixel} <= '0;
  end
endmodule

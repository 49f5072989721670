// ELTWISE. It reads a line of each operand in turn, so each lane needs one multiplier.
module fewmul_eltwise
  import fewmul_isa::*;
  import fewmul_types::*;
(
    input  logic                     clk,
    input  logic                     clear,
    input  logic                     start,
    input  eltwise_t                 operation,
    output logic                     finished,
    output request_t                 request,
    input  logic                     granted,
    input  logic [$bits(line_t)-1:0] line,
    output line_t                    results
);
  // The cycles from a read to the results that it completes.
  localparam int MADE = READ_LATENCY + 3;

  wire sum_t sum = operation.sum;
  logic active, all_ends, is_read, is_second, made_is_last;
  move_t move;
  span_t target_span, made_span;
  place_t a, b;
  logic [MADE:1] reads, seconds;
  logic signed [26:0] multiplier;
  logic [8*LANES-1:0] made;

  wire place_t line_pitch = place_t'(operation.target.pixels);
  wire span_t read_span = '{mask: target_span.mask, first: is_second ? b : a, stride: 8'd1};
  wire unused_pixels = ^line;

  fewmul_line_walker lines (
      .clk,
      .clear,
      .start,
      .target(operation.target),
      .advance(is_read && is_second),
      .active,
      .move,
      .all_ends,
      .span(target_span)
  );

  fewmul_stepper firsts (
      .clk,
      .move,
      .first(place_t'(sum.a)),
      .plane_pitch(place_t'(sum.a_plane_pitch)),
      .row_pitch(place_t'(sum.a_row_pitch)),
      .line_pitch,
      .value(a)
  );

  fewmul_stepper others (
      .clk,
      .move,
      .first(place_t'(sum.b)),
      .plane_pitch(place_t'(sum.b_plane_pitch)),
      .row_pitch(place_t'(sum.b_row_pitch)),
      .line_pitch,
      .value(b)
  );

  always_ff @(posedge clk) begin
    if (is_read) is_second <= !is_second;
    reads <= MADE'({reads, is_read});
    seconds <= MADE'({seconds, is_second});
    multiplier <= {1'b0, seconds[READ_LATENCY-1] ? sum.b_multiplier : sum.a_multiplier};
    if (clear) {is_second, reads} <= '0;
  end

  fewmul_delay #($bits(span_t) + 1, MADE) target_delay (clk, {all_ends, target_span}, {made_is_last, made_span});

  for (genvar i = 0; i < LANES; i++) begin : g_lane
    logic signed [34:0] product;
    logic signed [36:0] total;
    wire signed [36-FRACTION:0] whole = total[36:FRACTION];

    always_ff @(posedge clk) begin
      if (reads[READ_LATENCY]) product <= 35'($signed(line[8*i+:8])) * 35'(multiplier);
      if (reads[READ_LATENCY+1]) total <= (seconds[READ_LATENCY+1] ? total : 37'(sum.offset)) + 37'(product);
      if (reads[READ_LATENCY+2]) begin
        if (whole < $bits(whole)'(operation.target.low)) made[8*i+:8] <= operation.target.low;
        else if (whole > $bits(whole)'(operation.target.high)) made[8*i+:8] <= operation.target.high;
        else made[8*i+:8] <= whole[7:0];
      end
    end
  end

  fewmul_lane_port port (
      .clk,
      .clear,
      .wants_read(active),
      .read_span,
      .line_ends(is_second),
      .is_read,
      .is_made(reads[MADE] && seconds[MADE]),
      .made_is_last,
      .made_span,
      .made,
      .finished,
      .request,
      .results,
      .granted
  );
endmodule

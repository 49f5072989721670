// ELTWISE. It reads a line of each operand in turn, so each lane needs one multiplier. For a product,
// what that makes of the first operand becomes the second one's factor.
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
  localparam int MADE = READ_LATENCY + 7;

  wire terms_t terms = operation.terms;
  wire stage_t stage = '{
      halves_up: terms.halves_up,
      zero: terms.zero,
      low: operation.target.low,
      high: operation.target.high
  };
  logic active, all_ends, is_read, is_second, made_is_last;
  move_t move;
  span_t target_span, made_span;
  place_t a, b;
  logic [MADE:1] reads, seconds;
  logic signed [7:0] zero;
  logic signed [26:0] multiplier;
  logic chains;
  logic [8*LANES-1:0] made;

  wire place_t line_pitch = place_t'(operation.target.pixels);
  wire span_t read_span = '{mask: target_span.mask, first: is_second ? b : a, stride: 8'(!(is_second && terms.broadcasts))};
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
      .first(place_t'(terms.a)),
      .plane_pitch(place_t'(terms.a_plane_pitch)),
      .row_pitch(place_t'(terms.a_row_pitch)),
      .line_pitch,
      .value(a)
  );

  fewmul_stepper others (
      .clk,
      .move,
      .first(place_t'(terms.b)),
      .plane_pitch(place_t'(terms.b_plane_pitch)),
      .row_pitch(place_t'(terms.b_row_pitch)),
      .line_pitch(terms.broadcasts ? '0 : line_pitch),
      .value(b)
  );

  always_ff @(posedge clk) begin
    if (is_read) is_second <= !is_second;
    reads <= MADE'({reads, is_read});
    seconds <= MADE'({seconds, is_second});
    zero <= seconds[READ_LATENCY-1] ? terms.b_zero : terms.a_zero;
    multiplier <= {1'b0, seconds[READ_LATENCY] ? terms.b_multiplier : terms.a_multiplier};
    chains <= seconds[READ_LATENCY] && terms.multiplies;
    if (clear) {is_second, reads} <= '0;
  end

  fewmul_delay #($bits(span_t) + 1, MADE) target_delay (clk, {all_ends, target_span}, {made_is_last, made_span});

  wire goes_on = seconds[READ_LATENCY+2] && !terms.multiplies;
  wire [5:0] shift = {4'(FRACTION / 4) + 4'(terms.finer), 2'(FRACTION % 4)};

  for (genvar i = 0; i < LANES; i++) begin : g_lane
    logic signed [8:0] operand;
    logic signed [34:0] product;
    logic signed [36:0] total;
    wire signed [26:0] factor = chains ? product[26:0] : multiplier;

    always_ff @(posedge clk) begin
      if (reads[READ_LATENCY]) operand <= 9'($signed(line[8*i+:8])) - 9'(zero);
      if (reads[READ_LATENCY+1]) product <= 35'(operand) * 35'(factor);
      if (reads[READ_LATENCY+2]) total <= (goes_on ? total : 37'(terms.offset)) + 37'(product);
    end

    fewmul_rounder #(37) rounder (
        .enable(reads[MADE-1:READ_LATENCY+3] != 0),
        .value(total),
        .result(made[8*i+:8]),
        .*
    );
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

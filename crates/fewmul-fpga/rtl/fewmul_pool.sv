// POOL: the maximum or the sum of each window, requantised.
module fewmul_pool
  import fewmul_isa::*;
  import fewmul_types::*;
(
    input  logic     clk,
    input  logic     clear,
    input  logic     start,
    input  pool_t    operation,
    input  logic     busy,
    output logic     finished,
    output request_t request,
    input  logic     granted,
    input  line_t    line,
    output line_t    results
);
  // The cycles from a line's last tap to its results.
  localparam int MADE = 6;
  // The most taps, times 255, with a sign.
  localparam int SUM_BITS = 26;

  step_t step, arrived;
  span_t span, made_span;
  logic [$bits(line_t)-1:0] taps;
  logic is_read, adds, restarts, made_is_last;
  logic [MADE:1] line_ends;
  logic [8*LANES-1:0] made;
  wire unused_steps = ^{step, arrived.plane_ends, taps};

  fewmul_window_walker walker (
      .clk,
      .clear,
      .start,
      .target(operation.target),
      .window(operation.window),
      .depth(20'd1),
      .plane_pitch(place_t'(operation.window.source_pitch)),
      .step,
      .span,
      .is_read,
      .line,
      .arrived,
      .taps
  );

  always_ff @(posedge clk) begin
    {adds, restarts} <= {arrived.valid, arrived.line_starts};
    line_ends <= clear ? '0 : MADE'({line_ends, arrived.valid && arrived.line_ends});
  end

  fewmul_delay #($bits(span_t) + 1, MADE) target_delay (
      clk,
      {arrived.all_ends, arrived.target},
      {made_is_last, made_span}
  );

  for (genvar i = 0; i < LANES; i++) begin : g_lane
    logic signed [8:0] tap;
    logic signed [SUM_BITS-1:0] total;

    always_ff @(posedge clk) begin
      if (busy) tap <= 9'($signed(taps[8*i+:8])) - 9'(operation.window.pad);
      if (adds) begin
        if (operation.pooling.sums && !restarts) total <= total + SUM_BITS'(tap);
        else if (restarts || tap > $signed(total[8:0])) total <= SUM_BITS'(tap);
      end
    end

    fewmul_requantiser #(SUM_BITS) lane (
        .clk,
        .enable(busy),
        .value(total),
        .multiplier(operation.pooling.multiplier),
        .shift(operation.pooling.shift),
        .zero(operation.window.zero),
        .low(operation.target.low),
        .high(operation.target.high),
        .result(made[8*i+:8])
    );
  end

  fewmul_lane_port port (
      .clk,
      .clear,
      .wants_read(step.valid),
      .read_span(span),
      .line_ends(step.line_ends),
      .is_read,
      .is_made(line_ends[MADE]),
      .made_is_last,
      .made_span,
      .made,
      .finished,
      .request,
      .results,
      .granted
  );
endmodule

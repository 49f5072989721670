// POOL: the maximum or the sum of each window, requantised.
//
// A window takes a cycle for each tap, so a line is requantised in POOL_PASSES passes while the next is read.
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
  // The cycles from a line's last tap to its totals, and to its results.
  localparam int SUMMED = 2;
  localparam int MADE = SUMMED + 6 + POOL_PASSES;
  // The most taps, times 255, with a sign.
  localparam int SUM_BITS = 26;

  step_t step, arrived;
  span_t span, made_span;
  logic [$bits(line_t)-1:0] taps;
  logic is_read, adds, restarts, made_is_last;
  logic [MADE:1] line_ends;
  logic [POOL_PASSES-2:0] recent_ends;
  logic [LANES-1:0][SUM_BITS-1:0] totals;
  logic [LANES-1:0][7:0] made;

  wire stage_t stage = '{
      halves_up: operation.pooling.halves_up,
      zero: operation.window.zero,
      low: operation.target.low,
      high: operation.target.high
  };
  wire is_passing = line_ends[MADE-1:SUMMED+1] != 0;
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
    line_ends <= MADE'({line_ends, arrived.valid && arrived.line_ends});
    recent_ends <= (POOL_PASSES - 1)'({recent_ends, is_read && step.line_ends});
    if (clear) {line_ends, recent_ends} <= '0;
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

    assign totals[i] = total;
  end

  for (genvar i = 0; i < LANES; i += POOL_PASSES) begin : g_share
    logic [SUM_BITS-1:0] value;
    logic [7:0] result;

    fewmul_passes #(POOL_PASSES, SUM_BITS) passes (
        .loads(line_ends[SUMMED]),
        .values(totals[i+:POOL_PASSES]),
        .enable(is_passing),
        .results(made[i+:POOL_PASSES]),
        .*
    );

    fewmul_requantiser #(SUM_BITS) lane (
        .enable(is_passing),
        .value(signed'(value)),
        .multiplier(operation.pooling.multiplier),
        .shift(operation.pooling.shift),
        .*
    );
  end

  fewmul_lane_port port (
      .clk,
      .clear,
      .wants_read(step.valid && !(step.line_ends && recent_ends != 0)),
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

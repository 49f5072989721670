// CONV. A line of results takes a cycle for each tap of each plane that it sums, and nothing stalls it.
//
// Its sums are requantised in PASSES passes while the next line is summed, which takes that many times
// fewer multipliers. Times below count the cycles since a tap has `arrived`.
module fewmul_conv
  import fewmul_isa::*;
  import fewmul_types::*;
(
    input  logic                                     clk,
    input  logic                                     clear,
    input  logic                                     start,
    input  conv_t                                    operation,
    input  logic                                     busy,
    output logic                                     finished,
    output logic                                     reads,
    output span_t                                    span,
    input  line_t                                    line,
    output logic [$clog2(WEIGHT_WORDS/CHANNELS)-1:0] weight_row,
    input  word_t                                    weights   [CHANNELS],
    output logic [         $clog2(BIAS_WORDS/2)-1:0] bias_row,
    input  word_t                                    biases    [       2],
    output request_t                                 request,
    output line_t                                    results
);
  localparam int SHARE = CHANNELS / PASSES;
  // When a line's sums are complete, and when its results are.
  localparam int SUMMED = 5;
  localparam int MADE = SUMMED + 6 + PASSES;

  wire filters_t filters = operation.filters;
  step_t step, arrived;
  line_t taps;
  place_t plane_pitch;
  logic [$bits(weight_row)-1:0] plane_weights, next_weights;
  logic [$bits(bias_row)-1:0] plane_biases;
  logic [PASSES-2:0] recent_ends;
  logic [SUMMED-1:1] adds, restarts, plane_ends;
  logic [MADE:1] line_ends, all_ends;
  logic signed [31:0] sums[PIXELS][CHANNELS];

  assign reads = step.valid && !(step.line_ends && recent_ends != 0);
  assign finished = all_ends[MADE];
  assign request.valid = line_ends[MADE] && !filters.hold;
  assign request.writes = 1'b1;
  wire unused_steps = ^{step.line_starts, step.all_ends, step.target, plane_ends[SUMMED-1]};

  fewmul_window_walker walker (
      .clk,
      .clear,
      .start,
      .target(operation.target),
      .window(operation.window),
      .depth(filters.depth),
      .plane_pitch,
      .step,
      .span,
      .is_read(reads),
      .line,
      .arrived,
      .taps
  );

  always_ff @(posedge clk) begin
    plane_pitch <= filters.grouped ? place_t'(filters.depth) * place_t'(operation.window.source_pitch) : '0;
    if (start) {plane_weights, next_weights} <= {2{$bits(weight_row)'(filters.weights)}};
    else if (reads && step.plane_ends) begin
      {plane_weights, next_weights} <= {2{plane_weights + $bits(weight_row)'(filters.weight_pitch)}};
    end else if (reads) next_weights <= step.line_ends ? plane_weights : next_weights + 1'b1;

    // Each pass reads a row of biases, which takes two cycles.
    bias_row <= line_ends[SUMMED-2] ? plane_biases : bias_row + 1'b1;
    if (start) plane_biases <= $bits(bias_row)'({filters.biases, $clog2(PASSES)'(0)});
    else if (plane_ends[SUMMED-2]) plane_biases <= plane_biases + $bits(bias_row)'(PASSES);
  end

  always_ff @(posedge clk) begin
    recent_ends <= (PASSES - 1)'({recent_ends, reads && step.line_ends});
    adds <= (SUMMED - 1)'({adds, arrived.valid});
    restarts <= (SUMMED - 1)'({restarts, arrived.line_starts && !filters.resume});
    plane_ends <= (SUMMED - 1)'({plane_ends, arrived.valid && arrived.plane_ends});
    line_ends <= MADE'({line_ends, arrived.valid && arrived.line_ends});
    all_ends <= MADE'({all_ends, arrived.valid && arrived.all_ends});
    if (clear) {recent_ends, adds, plane_ends, line_ends, all_ends} <= '0;
  end

  fewmul_delay #($bits(weight_row), READ_LATENCY) weights_delay (clk, next_weights, weight_row);
  fewmul_delay #($bits(span_t), MADE) target_delay (clk, arrived.target, request.span);

  fewmul_array array (
      .clk,
      .enable(busy),
      .taps,
      .weights,
      .adds(adds[SUMMED-1]),
      .restarts(restarts[SUMMED-1]),
      .sums
  );

  wire [2*WORD_BITS-1:0] entries = {biases[1], biases[0]};
  wire is_passing = line_ends[MADE-1:SUMMED+1] != 0;

  for (genvar j = 0; j < SHARE; j++) begin : g_share
    logic [15:0] multiplier;
    logic [5:0] shift;
    wire [31:0] bias = entries[64*j+:32];
    wire unused_spare = ^entries[64*j+54+:10];

    always_ff @(posedge clk) {shift, multiplier} <= entries[64*j+32+:22];

    for (genvar p = 0; p < PIXELS; p++) begin : g_pixel
      // The sums move down to the lane, and its results move in from above.
      logic [PASSES-1:0][31:0] waiting;
      logic [PASSES-1:0][7:0] made;
      logic [31:0] biased;
      logic [7:0] result;

      always_ff @(posedge clk) begin
        if (line_ends[SUMMED]) begin
          for (int pass = 0; pass < PASSES; pass++) waiting[pass] <= sums[p][pass*SHARE+j];
        end else if (is_passing) waiting[PASSES-2:0] <= waiting[PASSES-1:1];
        if (is_passing) {biased, made} <= {waiting[0] + bias, result, made[PASSES-1:1]};
      end

      fewmul_requantiser #(32) lane (
          .clk,
          .enable(is_passing),
          .value(biased),
          .multiplier,
          .shift,
          .zero(operation.window.zero),
          .low(operation.target.low),
          .high(operation.target.high),
          .result
      );

      for (genvar pass = 0; pass < PASSES; pass++) begin : g_pass
        assign results[p][8*(pass*SHARE+j)+:8] = made[pass];
      end
    end
  end
endmodule

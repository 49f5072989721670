// CONV. A line of results takes a cycle for each step on each plane that it sums, and nothing stalls it.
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
    // Its own port of the feature buffer.
    output logic [                  CONV_PIXELS-1:0] wanted,
    output place_t                                   first,
    input  wide_line_t                               line,
    output logic [$clog2(WEIGHT_WORDS/CHANNELS)-1:0] weight_row,
    input  word_t                                    weights      [  CHANNELS],
    output logic [$clog2(BIAS_WORDS/PASS_WORDS)-1:0] bias_row,
    input  word_t                                    biases       [PASS_WORDS],
    // LOAD's way to the tables.
    input  logic                                     writes_tables,
    input  logic [   $clog2(TABLES*TABLE_WORDS)-1:0] table_place,
    input  logic [            8*ENTRIES_IN_WORD-1:0] table_entries,
    output request_t                                 request,
    output line_t                                    results
);
  localparam int SHARE = CHANNELS / PASSES;
  // When a line's sums are complete, when they are requantised, and when they have been looked up.
  localparam int SUMMED = 5;
  localparam int MADE = SUMMED + 7 + PASSES;
  localparam int FOUND = MADE + 2 + LOOKUP_PASSES;

  wire filters_t filters = operation.filters;
  wire stage_t stage = '{
      halves_up: filters.halves_up,
      zero: operation.window.zero,
      low: operation.target.low,
      high: operation.target.high
  };
  step_t step, arrived;
  span_t span, made_span, found_span;
  wide_line_t taps;
  line_t made, found;
  place_t plane_pitch;
  logic [$bits(weight_row)-1:0] plane_weights, next_weights;
  slot_t next_slot, slot;
  logic [$bits(bias_row)-1:0] plane_biases;
  logic [LOOKUP_PASSES-2:0] recent_ends;
  logic [SUMMED-1:1] adds, restarts, plane_ends;
  logic [FOUND:1] line_ends, all_ends;
  logic signed [31:0] sums[PIXELS][CHANNELS];

  // A line cannot end while the passes of the one before are under way.
  wire is_early = filters.looks_up ? recent_ends != 0 : recent_ends[PASSES-2:0] != 0;
  wire reads = step.valid && !(step.line_ends && is_early);
  wire row_ends = filters.depthwise == 0 || next_slot == slot_t'(SLOTS - 1);
  assign first = span.first;
  assign finished = filters.looks_up ? all_ends[FOUND] : all_ends[MADE];
  assign results = filters.looks_up ? found : made;
  assign request = '{
          valid: (filters.looks_up ? line_ends[FOUND] : line_ends[MADE]) && !filters.hold,
          writes: 1'b1,
          span: filters.looks_up ? found_span : made_span
      };
  wire unused_steps = ^{step.line_starts, step.all_ends, step.target, span.stride, plane_ends[SUMMED-1]};

  always_comb begin
    wanted = '0;
    for (int neighbour = 0; neighbour < MOST_NEIGHBOURS; neighbour++) begin
      if (reads && (neighbour == 0 || neighbour < filters.depthwise)) wanted |= CONV_PIXELS'(span.mask) << neighbour;
    end
  end

  fewmul_window_walker #(CONV_PIXELS) walker (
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
    end else if (reads && step.line_ends) next_weights <= plane_weights;
    else if (reads && row_ends) next_weights <= next_weights + 1'b1;

    if (start || reads && (step.line_ends || row_ends)) next_slot <= '0;
    else if (reads) next_slot <= next_slot + 1'b1;

    // Each pass reads a row of biases, which takes two cycles.
    bias_row <= line_ends[SUMMED-2] ? plane_biases : bias_row + 1'b1;
    if (start) plane_biases <= $bits(bias_row)'({filters.biases, $clog2(PASSES)'(0)});
    else if (plane_ends[SUMMED-2]) plane_biases <= plane_biases + $bits(bias_row)'(PASSES);
  end

  always_ff @(posedge clk) begin
    recent_ends <= (LOOKUP_PASSES - 1)'({recent_ends, reads && step.line_ends});
    adds <= (SUMMED - 1)'({adds, arrived.valid});
    restarts <= (SUMMED - 1)'({restarts, arrived.line_starts && !filters.resume});
    plane_ends <= (SUMMED - 1)'({plane_ends, arrived.valid && arrived.plane_ends});
    line_ends <= FOUND'({line_ends, arrived.valid && arrived.line_ends});
    all_ends <= FOUND'({all_ends, arrived.valid && arrived.all_ends});
    // The next instruction may have a table, and must not take these lines for its own.
    if (!filters.looks_up) {line_ends[MADE+1], all_ends[MADE+1]} <= '0;
    if (clear) {recent_ends, adds, plane_ends, line_ends, all_ends} <= '0;
  end

  // The taps arrive READ_LATENCY + 1 cycles after their read, and a row of weights takes two.
  fewmul_delay #($bits(weight_row), READ_LATENCY - 1) weights_delay (clk, next_weights, weight_row);
  fewmul_delay #($bits(slot_t), READ_LATENCY + 1) slot_delay (clk, next_slot, slot);
  fewmul_delay #($bits(span_t), MADE) made_delay (clk, arrived.target, made_span);
  fewmul_delay #($bits(span_t), FOUND - MADE) found_delay (clk, made_span, found_span);

  fewmul_array array (
      .clk,
      .enable(busy),
      .depthwise(filters.depthwise),
      .taps,
      .weights,
      .slot,
      .adds(adds[SUMMED-1]),
      .restarts(restarts[SUMMED-1]),
      .sums
  );

  logic [PASS_WORDS*WORD_BITS-1:0] entries;
  wire is_passing = line_ends[MADE-1:SUMMED+1] != 0;

  for (genvar i = 0; i < PASS_WORDS; i++) begin : g_word
    assign entries[WORD_BITS*i+:WORD_BITS] = biases[i];
  end

  for (genvar j = 0; j < SHARE; j++) begin : g_share
    logic [15:0] multiplier;
    logic [5:0] shift;
    wire [31:0] bias = entries[64*j+:32];
    wire unused_spare = ^entries[64*j+54+:10];

    always_ff @(posedge clk) {shift, multiplier} <= entries[64*j+32+:22];

    for (genvar p = 0; p < PIXELS; p++) begin : g_pixel
      logic [PASSES-1:0][31:0] values;
      logic [PASSES-1:0][7:0] bytes;
      logic [31:0] value, biased;
      logic [7:0] result;

      for (genvar pass = 0; pass < PASSES; pass++) begin : g_pass
        assign values[pass] = sums[p][pass*SHARE+j];
        assign made[p][8*(pass*SHARE+j)+:8] = bytes[pass];
      end

      always_ff @(posedge clk) if (is_passing) biased <= value + bias;

      fewmul_passes #(PASSES, 32) passes (.loads(line_ends[SUMMED]), .enable(is_passing), .results(bytes), .*);
      fewmul_requantiser #(32) lane (.enable(is_passing), .value(biased), .*);
    end
  end

  fewmul_lookup lookup (
      .clk,
      .writes(writes_tables),
      .place(table_place),
      .written(table_entries),
      .which(filters.lookup),
      .loads(line_ends[MADE] && filters.looks_up),
      .line(made),
      .enable(line_ends[FOUND-1:MADE+1] != 0),
      .found
  );
endmodule

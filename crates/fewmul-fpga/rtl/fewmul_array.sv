// The multipliers. A sum has a line of taps and its weights five cycles after them.
//
// Normally a filter's multiplier `c` takes channel `c` of its pixel, as those of the other filters do. In a
// depthwise step it takes the filter's own channel, of the pixel `c` further on. Only the first
// MOST_NEIGHBOURS multipliers can do that, and the weights of the others are then 0.
module fewmul_array
  import fewmul_isa::*;
  import fewmul_types::*;
(
    input  logic               clk,
    input  logic               enable,
    // The neighbours of a depthwise step, or 0. It stays for a whole instruction.
    input  logic        [ 1:0] depthwise,
    input  wide_line_t         taps,
    input  word_t              weights  [CHANNELS],
    // Where the words of weights have those of a depthwise step. Otherwise it is 0.
    input  slot_t              slot,
    // Four cycles after the taps.
    input  logic               adds,
    input  logic               restarts,
    output logic signed [31:0] sums     [  PIXELS] [CHANNELS]
);
  // Two pixels' values as one operand.
  function automatic logic signed [26:0] pair(logic signed [7:0] low, logic signed [7:0] high);
    // With its sign extended, a negative lower value takes one off the upper.
    return PACKS_PRODUCTS ? {9'(high) - 9'(unsigned'(low[7])), 18'(low)} : {9'(high), 10'(0), low};
  endfunction

  word_t factors[CHANNELS];

  for (genvar k = 0; k < CHANNELS; k++) begin : g_weights
    wire [SLOTS-1:0][8*STEP_BYTES-1:0] slots = weights[k];

    for (genvar c = 0; c < CHANNELS; c++) begin : g_channel
      wire [7:0] weight = c < MOST_NEIGHBOURS ? slots[slot][8*(c%STEP_BYTES)+:8] : weights[k][8*c+:8];
      wire is_used = depthwise == 0 || c < MOST_NEIGHBOURS && 2'(c % MOST_NEIGHBOURS) < depthwise;

      always_ff @(posedge clk) factors[k][8*c+:8] <= is_used ? weight : '0;
    end
  end

  for (genvar p = 0; p < PIXELS; p += 2) begin : g_pair
    logic signed [26:0] shared[MOST_NEIGHBOURS:CHANNELS-1];

    for (genvar c = MOST_NEIGHBOURS; c < CHANNELS; c++) begin : g_channel
      always_ff @(posedge clk) if (enable) shared[c] <= pair(taps[p][8*c+:8], taps[p+1][8*c+:8]);
    end

    for (genvar k = 0; k < CHANNELS; k++) begin : g_filter
      logic signed [26:0] pairs[CHANNELS];

      for (genvar c = 0; c < CHANNELS; c++) begin : g_channel
        if (c < MOST_NEIGHBOURS) begin : g_own
          wire [7:0] low = depthwise != 0 ? taps[p+c][8*k+:8] : taps[p][8*c+:8];
          wire [7:0] high = depthwise != 0 ? taps[p+c+1][8*k+:8] : taps[p+1][8*c+:8];
          logic signed [26:0] own;

          always_ff @(posedge clk) if (enable) own <= pair(low, high);
          assign pairs[c] = own;
        end else begin : g_shared
          assign pairs[c] = shared[c];
        end
      end

      fewmul_dot_pair dot (
          .clk,
          .enable,
          .pairs,
          .weights(factors[k]),
          .adds,
          .restarts,
          .low_sum(sums[p][k]),
          .high_sum(sums[p+1][k])
      );
    end
  end
endmodule

// The multipliers. A sum has a line of taps five cycles after it, and takes the weights a cycle after it.
module fewmul_array
  import fewmul_isa::*;
  import fewmul_types::*;
(
    input  logic               clk,
    input  logic               enable,
    input  line_t              taps,
    input  word_t              weights [CHANNELS],
    // Four cycles after the taps.
    input  logic               adds,
    input  logic               restarts,
    output logic signed [31:0] sums    [  PIXELS] [CHANNELS]
);
  for (genvar p = 0; p < PIXELS; p += 2) begin : g_pair
    logic signed [26:0] pairs[CHANNELS];

    for (genvar c = 0; c < CHANNELS; c++) begin : g_channel
      wire signed [7:0] low = taps[p][8*c+:8], high = taps[p+1][8*c+:8];

      always_ff @(posedge clk) begin
        if (enable) pairs[c] <= {9'(high), 18'(0)} + (PACKS_PRODUCTS ? 27'(low) : {19'(0), low});
      end
    end

    for (genvar k = 0; k < CHANNELS; k++) begin : g_filter
      fewmul_dot_pair dot (
          .clk,
          .enable,
          .pairs,
          .weights(weights[k]),
          .adds,
          .restarts,
          .low_sum(sums[p][k]),
          .high_sum(sums[p+1][k])
      );
    end
  end
endmodule

// Two pixels times one filter, summed over the taps. A sum has a tap four cycles after its operands.
//
// The pixels lie 18 bits apart in one operand, so one DSP makes both products. Four products fit those 18
// bits, and the halves are parted after each such sum.
module fewmul_dot_pair
  import fewmul_isa::*;
  import fewmul_types::*;
(
    input  logic               clk,
    input  logic               enable,
    input  logic signed [26:0] pairs     [CHANNELS],
    input  word_t              weights,
    // Three cycles after the operands.
    input  logic               adds,
    input  logic               restarts,
    output logic signed [31:0] low_sum,
    output logic signed [31:0] high_sum
);
  localparam int TAP_BITS = 16 + $clog2(CHANNELS);

  logic signed [35:0] products[CHANNELS], quads[CHANNELS/4];
  logic signed [TAP_BITS-1:0] low_tap, high_tap, low_total, high_total;

  for (genvar c = 0; c < CHANNELS; c++) begin : g_channel
    wire signed [7:0] weight = weights[8*c+:8];

    if (PACKS_PRODUCTS) begin : g_packed
      always_ff @(posedge clk) if (enable) products[c] <= 36'(pairs[c]) * 36'(weight);
    end else begin : g_apart
      // The pixels lie side by side, and nothing borrows from the upper one.
      wire signed [7:0] low = pairs[c][7:0], high = pairs[c][25:18];
      wire unused_gap = ^{pairs[c][26], pairs[c][17:8]};

      always_ff @(posedge clk) if (enable) products[c] <= {18'(high) * 18'(weight), 18'(0)} + 36'(18'(18'(low) * 18'(weight)));
    end
  end

  for (genvar q = 0; q < CHANNELS / 4; q++) begin : g_quad
    always_ff @(posedge clk) begin
      if (enable) quads[q] <= products[4*q] + products[4*q+1] + products[4*q+2] + products[4*q+3];
    end
  end

  always_comb begin
    {low_total, high_total} = '0;
    for (int q = 0; q < CHANNELS / 4; q++) begin
      low_total += TAP_BITS'($signed(quads[q][17:0]));
      // A negative lower half has borrowed from the upper.
      high_total += TAP_BITS'($signed(quads[q][35:18])) + $signed(TAP_BITS'(quads[q][17]));
    end
  end

  always_ff @(posedge clk) begin
    if (enable) {low_tap, high_tap} <= {low_total, high_total};
    if (adds) begin
      low_sum  <= (restarts ? 0 : low_sum) + 32'(low_tap);
      high_sum <= (restarts ? 0 : high_sum) + 32'(high_tap);
    end
  end
endmodule

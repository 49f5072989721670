// LOAD's other end: writes the words that have come to their buffer. Features are gathered into lines, so
// that they take the shared port only now and then.
module fewmul_load
  import fewmul_isa::*;
  import fewmul_types::*;
(
    input  logic        clk,
    input  logic        clear,
    input  logic        word_valid,
    output logic        word_ready,
    input  word_t       word,
    input  logic        burst_ends,
    input  purpose_t    purpose,
    output request_t    request,
    input  logic        granted,
    // A word of constants is the line's first.
    output logic        writes_weights,
    output logic        writes_biases,
    output logic        writes_tables,
    output logic [19:0] place,
    output line_t       line,
    output ending_t     ending
);
  logic is_full;
  logic [1:0] buffer;
  logic [PIXELS-1:0] mask;
  logic [$clog2(PIXELS)-1:0] pixel;
  length_t beat;
  ending_t pending;

  wire is_written = is_full && (buffer != BUFFER_FEATURES || granted);
  wire line_ends = burst_ends || &pixel || purpose.buffer != BUFFER_FEATURES;
  assign word_ready = !is_full || is_written;
  assign writes_weights = is_full && buffer == BUFFER_WEIGHTS;
  assign writes_biases = is_full && buffer == BUFFER_BIASES;
  assign writes_tables = is_full && buffer == BUFFER_TABLES;
  assign request = '{
          valid: is_full && buffer == BUFFER_FEATURES,
          writes: 1'b1,
          span: '{mask: mask, first: place_t'(place), stride: 8'd1}
      };

  for (genvar i = 0; i < PIXELS; i++) begin : g_pixel
    always_ff @(posedge clk) if (word_valid && pixel == $bits(pixel)'(i)) line[i] <= word;
  end

  always_ff @(posedge clk) begin
    ending <= is_written ? pending : '0;
    if (is_written) is_full <= 1'b0;
    if (word_valid) begin
      if (pixel == 0) place <= purpose.place + 20'(beat);
      mask <= pixel == 0 ? PIXELS'(1) : {mask[PIXELS-2:0], 1'b1};
      {is_full, buffer} <= {line_ends, purpose.buffer};
      pending <= burst_ends ? purpose.ending : '0;
      pixel <= line_ends ? '0 : pixel + 1'b1;
      beat <= burst_ends ? '0 : beat + 1'b1;
    end
    if (clear) {is_full, pixel, beat, ending} <= '0;
  end
endmodule

// The crossbar of one port of the feature buffer. Word `n` lies in bank `n % BANKS`.
module fewmul_bank_router
  import fewmul_isa::*;
  import fewmul_types::*;
#(
    parameter int ROW_BITS = 1,
    // The most words of one access.
    parameter int WORDS = PIXELS
) (
    input  logic                     clk,
    // The wanted words among evenly spaced ones. Each is in a bank of its own, or else all are the same.
    input  logic [        WORDS-1:0] wanted,
    input  place_t                   first,
    input  logic [              7:0] stride,
    // A cycle later: the pixel that each bank serves.
    output logic [$clog2(WORDS)-1:0] pixels [BANKS],
    // Two cycles later.
    output logic                     enables[BANKS],
    output logic [     ROW_BITS-1:0] rows   [BANKS],
    // The banks' answers two cycles after that, and the line in the next.
    input  word_t                    words  [BANKS],
    output word_t [       WORDS-1:0] line
);
  localparam int BANK_BITS = $clog2(BANKS);

  logic [WORDS-1:0] mask;
  logic [WORDS-1:0][BANK_BITS-1:0] banks, answering;
  logic [WORDS-1:0][ROW_BITS-1:0] wanted_rows;

  always_ff @(posedge clk) mask <= wanted;

  for (genvar pixel = 0; pixel < WORDS; pixel++) begin : g_pixel
    always_ff @(posedge clk) begin
      {wanted_rows[pixel], banks[pixel]} <= first + place_t'(multiple(stride, 5'(pixel)));
      line[pixel] <= words[answering[pixel]];
    end
  end

  for (genvar bank = 0; bank < BANKS; bank++) begin : g_bank
    logic is_wanted;

    always_comb begin
      {is_wanted, pixels[bank]} = '0;
      for (int pixel = 0; pixel < WORDS; pixel++) begin
        if (mask[pixel] && banks[pixel] == BANK_BITS'(bank)) begin
          is_wanted = 1'b1;
          pixels[bank] |= $clog2(WORDS)'(pixel);
        end
      end
    end

    always_ff @(posedge clk) begin
      enables[bank] <= is_wanted;
      rows[bank] <= wanted_rows[pixels[bank]];
    end
  end

  fewmul_delay #(WORDS * BANK_BITS, READ_LATENCY - 2) banks_delay (clk, banks, answering);
endmodule

// Weights or biases: LOAD writes a word a cycle, and CONV reads a row of them, which takes two cycles.
module fewmul_constant_buffer
  import fewmul_isa::*;
  import fewmul_types::*;
#(
    parameter int WORDS = 4,
    parameter int ROW_WORDS = 2
) (
    input  logic                               clk,
    input  logic                               writes,
    input  logic [          $clog2(WORDS)-1:0] place,
    input  word_t                              written,
    input  logic [$clog2(WORDS/ROW_WORDS)-1:0] row,
    output word_t                              words  [ROW_WORDS]
);
  localparam int BANK_BITS = $clog2(ROW_WORDS);

  for (genvar bank = 0; bank < ROW_WORDS; bank++) begin : g_bank
    word_t read;

    wire is_written = writes && place[BANK_BITS-1:0] == BANK_BITS'(bank);
    wire [$bits(row)-1:0] written_row = place[$clog2(WORDS)-1:BANK_BITS];

    // Not every tool takes a parameter in an attribute. Tokens keep a row from being used as it is written.
    if (USES_URAM) begin : g_ultra
      (* ram_style = "ultra", no_rw_check *) word_t rows[WORDS/ROW_WORDS];
      always_ff @(posedge clk) if (is_written) rows[written_row] <= written;
      always_ff @(posedge clk) read <= rows[row];
    end else begin : g_block
      (* ram_style = "block", no_rw_check *) word_t rows[WORDS/ROW_WORDS];
      always_ff @(posedge clk) if (is_written) rows[written_row] <= written;
      always_ff @(posedge clk) read <= rows[row];
    end

    always_ff @(posedge clk) words[bank] <= read;
  end
endmodule

// One bank of features in block RAM: a port that reads, and one that reads or writes. Reads take two cycles.
module fewmul_feature_bank
  import fewmul_types::*;
#(
    parameter int ROWS = 2
) (
    input  logic                    clk,
    input  logic                    own_enable,
    input  logic [$clog2(ROWS)-1:0] own_row,
    output word_t                   own_word,
    input  logic                    shared_enable,
    input  logic                    shared_writes,
    input  logic [$clog2(ROWS)-1:0] shared_row,
    input  word_t                   written,
    output word_t                   shared_word
);
  // A read that meets a write is one of padding, whose value is dropped.
  (* ram_style = "block", no_rw_check *) word_t words[ROWS];
  word_t own_read, shared_read;

  always_ff @(posedge clk) if (own_enable) own_read <= words[own_row];

  always_ff @(posedge clk) begin
    if (shared_enable) begin
      if (shared_writes) words[shared_row] <= written;
      else shared_read <= words[shared_row];
    end
  end

  always_ff @(posedge clk) begin
    own_word <= own_read;
    shared_word <= shared_read;
  end
endmodule

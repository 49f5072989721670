// The tables. A line is looked up in LOOKUP_PASSES passes, and is found two cycles after the last of them.
//
// Each lane has a copy of all the tables in a block RAM of its own, and LOAD writes all the copies at once.
module fewmul_lookup
  import fewmul_isa::*;
  import fewmul_types::*;
(
    input  logic                                    clk,
    input  logic                                    writes,
    input  logic [$clog2(TABLES * TABLE_WORDS)-1:0] place,
    input  logic [ENTRIES_IN_WORD-1:0][7:0]         written,
    // The table stays for a whole instruction.
    input  logic [$clog2(TABLES)-1:0]               which,
    input  logic                                    loads,
    input  line_t                                   line,
    // High from the cycle after `loads` until the line is found.
    input  logic                                    enable,
    output line_t                                   found
);
  localparam int ENTRY_BITS = $clog2(ENTRIES_IN_WORD);

  for (genvar p = 0; p < PIXELS; p++) begin : g_pixel
    for (genvar c = 0; c < CHANNELS; c += LOOKUP_PASSES) begin : g_lane
      // Tokens keep a table from being used as it is written.
      (* ram_style = "block", no_rw_check *) logic [8*ENTRIES_IN_WORD-1:0] words[TABLES * TABLE_WORDS];
      logic [ENTRIES_IN_WORD-1:0][7:0] entries;
      logic [ENTRY_BITS-1:0] entry;
      logic [7:0] value;

      always_ff @(posedge clk) if (writes) words[place] <= written;
      // The first entry is that of -128.
      always_ff @(posedge clk) if (enable) entries <= words[{which, !value[7], value[6:ENTRY_BITS]}];
      always_ff @(posedge clk) if (enable) entry <= value[ENTRY_BITS-1:0];

      fewmul_passes #(LOOKUP_PASSES, 8) passes (
          .values(line[p][8*c+:8*LOOKUP_PASSES]),
          .result(entries[entry]),
          .results(found[p][8*c+:8*LOOKUP_PASSES]),
          .*
      );
    end
  end
endmodule

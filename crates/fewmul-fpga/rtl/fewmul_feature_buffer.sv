// The maps. CONV reads a line a cycle through a port of its own, and all other accesses share the second.
// Both ports are as deep, so a read sees every write that was granted before it.
module fewmul_feature_buffer
  import fewmul_isa::*;
  import fewmul_types::*;
(
    input  logic                   clk,
    input  logic [CONV_PIXELS-1:0] own_wanted,
    input  place_t                 own_first,
    input  logic [            7:0] own_stride,
    output wide_line_t             own_line,
    input  request_t               requests   [ENGINES],
    input  line_t                  results    [ENGINES],
    output engines_t               granted,
    output line_t                  shared_line
);
  localparam int ROWS = FEATURE_WORDS / BANKS;
  localparam int ROW_BITS = $clog2(ROWS);
  // The array cannot stall, and a bus that waits loses bandwidth.
  localparam int PRIORITY[ENGINES] = '{ENGINE_CONV, ENGINE_LOAD, ENGINE_SAVE, ENGINE_POOL, ENGINE_ELTWISE};

  request_t chosen;
  line_t line;
  logic [1:0] writes;
  logic [$clog2(PIXELS)-1:0] shared_pixels[BANKS];
  logic [$clog2(CONV_PIXELS)-1:0] unused_pixels[BANKS];
  logic own_enables[BANKS], shared_enables[BANKS];
  logic [ROW_BITS-1:0] own_rows[BANKS], shared_rows[BANKS];
  word_t own_words[BANKS], shared_words[BANKS];

  always_comb begin
    {granted, chosen} = '0;
    for (int i = 0; i < ENGINES; i++) begin
      if (!chosen.valid) begin
        chosen = requests[PRIORITY[i]];
        granted[PRIORITY[i]] = chosen.valid;
      end
    end
  end

  always_ff @(posedge clk) begin
    writes <= {writes[0], chosen.writes};
    for (int engine = 0; engine < ENGINES; engine++) begin
      if (granted[engine] && engine != ENGINE_SAVE) line <= results[engine];
    end
  end

  fewmul_bank_router #(ROW_BITS, CONV_PIXELS) own (
      .clk,
      .wanted(own_wanted),
      .first(own_first),
      .stride(own_stride),
      .pixels(unused_pixels),
      .enables(own_enables),
      .rows(own_rows),
      .words(own_words),
      .line(own_line)
  );

  fewmul_bank_router #(ROW_BITS) shared (
      .clk,
      .wanted(chosen.valid ? chosen.span.mask : '0),
      .first(chosen.span.first),
      .stride(chosen.span.stride),
      .pixels(shared_pixels),
      .enables(shared_enables),
      .rows(shared_rows),
      .words(shared_words),
      .line(shared_line)
  );

  for (genvar bank = 0; bank < BANKS; bank++) begin : g_bank
    word_t written;

    always_ff @(posedge clk) if (writes[0]) written <= line[shared_pixels[bank]];

    fewmul_feature_bank #(ROWS) memory (
        .clk,
        .own_enable(own_enables[bank]),
        .own_row(own_rows[bank]),
        .own_word(own_words[bank]),
        .shared_enable(shared_enables[bank]),
        .shared_writes(writes[1]),
        .shared_row(shared_rows[bank]),
        .written,
        .shared_word(shared_words[bank])
    );
  end
endmodule

// One core of the fewmul accelerator. docs/isa.md describes its instructions and its registers.
module fewmul_core
  import fewmul_isa::*;
  import fewmul_types::*;
(
    input  logic aclk,
    input  logic aresetn,
    // High from the end of a run until the host writes 0 to the control register.
    output logic irq,

    // AXI-Lite, for the registers.
    input  logic        s_axi_awvalid,
    output logic        s_axi_awready,
    input  logic [11:0] s_axi_awaddr,
    input  logic        s_axi_wvalid,
    output logic        s_axi_wready,
    input  logic [31:0] s_axi_wdata,
    input  logic [ 3:0] s_axi_wstrb,
    output logic        s_axi_bvalid,
    input  logic        s_axi_bready,
    output logic [ 1:0] s_axi_bresp,
    input  logic        s_axi_arvalid,
    output logic        s_axi_arready,
    input  logic [11:0] s_axi_araddr,
    output logic        s_axi_rvalid,
    input  logic        s_axi_rready,
    output logic [31:0] s_axi_rdata,
    output logic [ 1:0] s_axi_rresp,

    // AXI4, to the DDR. A beat is a word.
    output logic                    m_axi_awvalid,
    input  logic                    m_axi_awready,
    output logic                    m_axi_awid,
    output logic [ADDRESS_BITS-1:0] m_axi_awaddr,
    output logic [             7:0] m_axi_awlen,
    output logic [             2:0] m_axi_awsize,
    output logic [             1:0] m_axi_awburst,
    output logic [             3:0] m_axi_awcache,
    output logic [             2:0] m_axi_awprot,
    output logic                    m_axi_wvalid,
    input  logic                    m_axi_wready,
    output logic [   WORD_BITS-1:0] m_axi_wdata,
    output logic [    CHANNELS-1:0] m_axi_wstrb,
    output logic                    m_axi_wlast,
    input  logic                    m_axi_bvalid,
    output logic                    m_axi_bready,
    input  logic                    m_axi_bid,
    input  logic [             1:0] m_axi_bresp,
    output logic                    m_axi_arvalid,
    input  logic                    m_axi_arready,
    output logic                    m_axi_arid,
    output logic [ADDRESS_BITS-1:0] m_axi_araddr,
    output logic [             7:0] m_axi_arlen,
    output logic [             2:0] m_axi_arsize,
    output logic [             1:0] m_axi_arburst,
    output logic [             3:0] m_axi_arcache,
    output logic [             2:0] m_axi_arprot,
    input  logic                    m_axi_rvalid,
    output logic                    m_axi_rready,
    input  logic                    m_axi_rid,
    input  logic [   WORD_BITS-1:0] m_axi_rdata,
    input  logic [             1:0] m_axi_rresp,
    input  logic                    m_axi_rlast
);
  localparam int WIDTHS[ENGINES] = '{$bits(load_t), $bits(save_t), $bits(conv_t), $bits(pool_t), $bits(eltwise_t)};

  wire clk = aclk;
  wire reset = !aresetn;

  // Incrementing bursts of whole words, to ordinary memory that is not secure.
  assign {m_axi_awid, m_axi_awsize, m_axi_awburst} = {1'b0, 3'($clog2(CHANNELS)), 2'b01};
  assign {m_axi_arid, m_axi_arsize, m_axi_arburst} = {1'b0, 3'($clog2(CHANNELS)), 2'b01};
  assign {m_axi_awcache, m_axi_awprot, m_axi_arcache, m_axi_arprot} = {2{4'b0011, 3'b010}};
  assign {s_axi_bresp, s_axi_rresp} = '0;
  wire unused_inputs = ^{m_axi_bid, m_axi_rid, s_axi_awaddr[1:0], s_axi_araddr[1:0]};

  // Control.
  logic writes_register, clear, read_fault, write_fault, reads_quiet, writes_quiet, dispatches;
  logic [31:0] register_value, program_page, instructions, constants_page, activations_page;
  status_t verdict;
  engines_t busy;

  fewmul_register_port register_port (
      .clk,
      .reset,
      .awvalid(s_axi_awvalid),
      .awready(s_axi_awready),
      .wvalid(s_axi_wvalid),
      .wready(s_axi_wready),
      .bvalid(s_axi_bvalid),
      .bready(s_axi_bready),
      .arvalid(s_axi_arvalid),
      .arready(s_axi_arready),
      .rvalid(s_axi_rvalid),
      .rready(s_axi_rready),
      .rdata(s_axi_rdata),
      .writes(writes_register),
      .value(register_value)
  );

  fewmul_control control (
      .writes(writes_register),
      .written_register(s_axi_awaddr[11:2]),
      .written(s_axi_wdata),
      .strobes(s_axi_wstrb),
      .read_register(s_axi_araddr[11:2]),
      .value(register_value),
      .bus_fault(read_fault || write_fault),
      .bus_quiet(reads_quiet && writes_quiet),
      .reads_word(m_axi_rvalid && m_axi_rready),
      .writes_word(m_axi_wvalid && m_axi_wready),
      .*
  );

  // Instructions and tokens.
  burst_t fetch_burst;
  logic fetch_taken, fetch_valid, complete;
  instruction_t instruction;
  engines_t push, full, idle, ready, start, signals[ENGINES];
  ending_t endings[ENGINES];

  fewmul_fetch fetch (
      .page(program_page),
      .burst(fetch_burst),
      .burst_taken(fetch_taken),
      .word_valid(fetch_valid),
      .word(m_axi_rdata),
      .taken(dispatches),
      .*
  );

  fewmul_dispatch dispatch (.opcode(instruction.opcode), .body(instruction.body), .taken(dispatches), .*);

  for (genvar engine = 0; engine < ENGINES; engine++) begin : g_engine
    logic [WIDTHS[engine]-1:0] operation;
    engines_t tokens;

    for (genvar giver = 0; giver < ENGINES; giver++) begin : g_giver
      assign tokens[giver] = giver != engine && endings[giver].finishes && endings[giver].signals[engine];
    end

    fewmul_queue #(WIDTHS[engine]) queue (
        .clk,
        .clear,
        .push(push[engine]),
        .pushed_waits(instruction.waits),
        .pushed_signals(instruction.signals),
        .pushed(instruction.body[WIDTHS[engine]-1:0]),
        .full(full[engine]),
        .tokens,
        .ready(ready[engine]),
        .start(start[engine]),
        .operation,
        .signals(signals[engine]),
        .finished(endings[engine].finishes),
        .busy(busy[engine]),
        .idle(idle[engine])
    );
  end

  // LOAD.
  burst_t load_burst;
  purpose_t load_purpose, purpose;
  logic load_taken, load_valid, load_ready, load_granted, writes_weights, writes_biases, writes_tables;
  request_t load_request;
  logic [19:0] load_place;
  line_t load_line;

  fewmul_burst_walker load_walker (
      .start(start[ENGINE_LOAD]),
      .transfer(g_engine[ENGINE_LOAD].operation),
      .signals(signals[ENGINE_LOAD]),
      .ready(ready[ENGINE_LOAD]),
      .burst(load_burst),
      .purpose(load_purpose),
      .taken(load_taken),
      .*
  );

  fewmul_reader reader (
      .closing(clear),
      .quiet(reads_quiet),
      .fault(read_fault),
      .arvalid(m_axi_arvalid),
      .arready(m_axi_arready),
      .araddr(m_axi_araddr),
      .arlen(m_axi_arlen),
      .rvalid(m_axi_rvalid),
      .rready(m_axi_rready),
      .rerror(m_axi_rresp >= 2'b10),
      .rlast(m_axi_rlast),
      .*
  );

  fewmul_load load (
      .word_valid(load_valid),
      .word_ready(load_ready),
      .word(m_axi_rdata),
      .burst_ends(m_axi_rlast),
      .request(load_request),
      .granted(load_granted),
      .place(load_place),
      .line(load_line),
      .ending(endings[ENGINE_LOAD]),
      .*
  );

  // SAVE.
  burst_t save_burst;
  purpose_t save_purpose;
  logic burst_ready, burst_taken, word_valid, word_taken, save_granted;
  request_t save_request;
  line_t shared_line;
  word_t word;
  wire unused_buffer = ^save_purpose.buffer;

  fewmul_burst_walker save_walker (
      .start(start[ENGINE_SAVE]),
      .transfer(g_engine[ENGINE_SAVE].operation),
      .signals(signals[ENGINE_SAVE]),
      .ready(ready[ENGINE_SAVE]),
      .burst(save_burst),
      .purpose(save_purpose),
      .taken(burst_taken),
      .*
  );

  fewmul_save save (
      .burst_length(save_burst.length),
      .burst_place(place_t'(save_purpose.place)),
      .request(save_request),
      .granted(save_granted),
      .line(shared_line),
      .*
  );

  fewmul_writer writer (
      .closing(clear),
      .quiet(writes_quiet),
      .fault(write_fault),
      .burst({save_burst.valid && burst_ready, save_burst.address, save_burst.length}),
      .burst_ending(save_purpose.ending),
      .ending(endings[ENGINE_SAVE]),
      .awvalid(m_axi_awvalid),
      .awready(m_axi_awready),
      .awaddr(m_axi_awaddr),
      .awlen(m_axi_awlen),
      .wvalid(m_axi_wvalid),
      .wready(m_axi_wready),
      .wdata(m_axi_wdata),
      .wstrb(m_axi_wstrb),
      .wlast(m_axi_wlast),
      .bvalid(m_axi_bvalid),
      .bready(m_axi_bready),
      .berror(m_axi_bresp >= 2'b10),
      .*
  );

  // The engines that compute take one instruction at a time.
  logic [ENGINE_ELTWISE:ENGINE_CONV] finished;

  for (genvar engine = ENGINE_CONV; engine <= ENGINE_ELTWISE; engine++) begin : g_computing
    assign ready[engine]   = !busy[engine];
    assign endings[engine] = '{finishes: finished[engine], signals: signals[engine]};
  end

  fewmul_engines engines (
      .start(start[ENGINE_ELTWISE:ENGINE_CONV]),
      .busy(busy[ENGINE_POOL:ENGINE_CONV]),
      .conv(g_engine[ENGINE_CONV].operation),
      .pool(g_engine[ENGINE_POOL].operation),
      .eltwise(g_engine[ENGINE_ELTWISE].operation),
      .*
  );
endmodule

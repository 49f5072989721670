// The registers, the counters, and the states of a run.
//
// However a run ends, the engines are cleared at once, but the status changes only when every burst is
// closed. So the host never takes back memory that is still being written.
module fewmul_control
  import fewmul_isa::*;
  import fewmul_types::*;
(
    input  logic        clk,
    input  logic        reset,
    input  logic        writes,
    input  logic [ 9:0] written_register,
    input  logic [31:0] written,
    input  logic [ 3:0] strobes,
    input  logic [ 9:0] read_register,
    output logic [31:0] value,
    output logic [31:0] program_page,
    output logic [31:0] instructions,
    output logic [31:0] constants_page,
    output logic [31:0] activations_page,
    output logic        clear,
    output logic        irq,
    input  status_t     verdict,
    input  logic        bus_fault,
    input  logic        bus_quiet,
    // What the counters count, in the order of their registers.
    input  logic        dispatches,
    input  logic        reads_word,
    input  logic        writes_word,
    input  engines_t    busy
);
  localparam int COUNTERS = REGISTER_ELTWISE_CYCLES - REGISTER_DISPATCHED + 1;

  status_t status, outcome;
  logic [31:0] counters[COUNTERS];

  wire commands = writes && written_register == 10'(REGISTER_CONTROL) && strobes[0];
  wire starts = commands && written[0] && status == STATUS_IDLE;
  wire stops = commands && !written[0];
  wire [COUNTERS-1:0] events = {busy, writes_word, reads_word, 1'b1, dispatches};
  wire [31:0] lanes = {{8{strobes[3]}}, {8{strobes[2]}}, {8{strobes[1]}}, {8{strobes[0]}}};

  always_ff @(posedge clk) begin
    irq <= status != STATUS_IDLE && status != STATUS_RUNNING;
    if (!clear) begin
      if (bus_fault) {clear, outcome} <= {1'b1, STATUS_BUS_ERROR};
      else if (verdict != STATUS_RUNNING) {clear, outcome} <= {1'b1, verdict};
      // The program has run out without an `end`.
      else if (counters[0] == instructions) {clear, outcome} <= {1'b1, STATUS_ILLEGAL};
    end else if (bus_quiet) status <= outcome;
    if (starts) {clear, status} <= {1'b0, STATUS_RUNNING};
    if (stops) {clear, outcome} <= {1'b1, STATUS_IDLE};
    if (reset) {clear, irq, status, outcome} <= {2'b10, STATUS_IDLE, STATUS_IDLE};
  end

  // A run's addresses cannot be changed under it.
  always_ff @(posedge clk) begin
    if (writes && status != STATUS_RUNNING) begin
      unique case (int'(written_register))
        REGISTER_PROGRAM_PAGE: program_page <= program_page & ~lanes | written & lanes;
        REGISTER_INSTRUCTIONS: instructions <= instructions & ~lanes | written & lanes;
        REGISTER_CONSTANTS_PAGE: constants_page <= constants_page & ~lanes | written & lanes;
        REGISTER_ACTIVATIONS_PAGE: activations_page <= activations_page & ~lanes | written & lanes;
        default: ;
      endcase
    end
    if (reset) {program_page, instructions, constants_page, activations_page} <= '0;
  end

  for (genvar i = 0; i < COUNTERS; i++) begin : g_counter
    always_ff @(posedge clk) begin
      if (starts || reset) counters[i] <= '0;
      else if (events[i] && !clear && !(&counters[i])) counters[i] <= counters[i] + 1'b1;
    end
  end

  always_comb begin
    unique case (int'(read_register))
      REGISTER_IDENTITY: value = IDENTITY;
      REGISTER_VERSION: value = VERSION;
      REGISTER_PIXELS: value = PIXELS;
      REGISTER_CHANNELS: value = CHANNELS;
      REGISTER_LANES: value = LANES;
      REGISTER_FEATURE_WORDS: value = FEATURE_WORDS;
      REGISTER_WEIGHT_WORDS: value = WEIGHT_WORDS;
      REGISTER_BIAS_WORDS: value = BIAS_WORDS;
      REGISTER_STATUS: value = 32'(status);
      REGISTER_PROGRAM_PAGE: value = program_page;
      REGISTER_INSTRUCTIONS: value = instructions;
      REGISTER_CONSTANTS_PAGE: value = constants_page;
      REGISTER_ACTIVATIONS_PAGE: value = activations_page;
      default: value = '0;
    endcase
    for (int i = 0; i < COUNTERS; i++) begin
      if (int'(read_register) == REGISTER_DISPATCHED + i) value = counters[i];
    end
  end
endmodule

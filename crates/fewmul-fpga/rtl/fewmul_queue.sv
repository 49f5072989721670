// The instructions in front of one engine, and the tokens that the others have given it.
module fewmul_queue
  import fewmul_isa::*;
  import fewmul_types::*;
#(
    // The bits of its operation.
    parameter int WIDTH = 1
) (
    input  logic             clk,
    input  logic             clear,
    input  logic             push,
    input  engines_t         pushed_waits,
    input  engines_t         pushed_signals,
    input  logic [WIDTH-1:0] pushed,
    output logic             full,
    // The engines that give it a token in this cycle.
    input  engines_t         tokens,
    // The engine can start another. It says so no longer from the cycle after `start`.
    input  logic             ready,
    // From `start` on, these stay until the next.
    output logic             start,
    output logic [WIDTH-1:0] operation,
    output engines_t         signals,
    input  logic             finished,
    output logic             busy,
    output logic             idle
);
  logic [WIDTH-1:0] next;
  engines_t next_waits, next_signals, has_token;
  logic [$clog2(QUEUE):0] count;
  // LOAD and SAVE start an instruction while the bursts of earlier ones are under way.
  logic [$clog2(MOST_BURSTS)+1:0] unfinished;

  wire pop = count != 0 && ready && !start && (next_waits & ~has_token) == 0;
  assign full = count[$clog2(QUEUE)];
  assign busy = unfinished != 0;
  assign idle = !busy && count == 0;

  fewmul_fifo #(WIDTH + 2 * ENGINES, QUEUE) waiting (
      .clk,
      .clear,
      .push,
      .pushed({pushed, pushed_waits, pushed_signals}),
      .pop,
      .head({next, next_waits, next_signals}),
      .count
  );

  always_ff @(posedge clk) begin
    start <= pop;
    if (pop) {operation, signals} <= {next, next_signals};
    if (pop != finished) unfinished <= pop ? unfinished + 1'b1 : unfinished - 1'b1;
    if (clear) {start, unfinished} <= '0;
  end

  for (genvar giver = 0; giver < ENGINES; giver++) begin : g_giver
    logic [$clog2(MOST_INSTRUCTIONS)-1:0] kept;
    // The count follows a cycle late, in which `start` rules out another pop.
    logic is_taken;

    assign has_token[giver] = kept != 0;

    always_ff @(posedge clk) begin
      is_taken <= pop && next_waits[giver];
      if (tokens[giver] != is_taken) kept <= is_taken ? kept - 1'b1 : kept + 1'b1;
      if (clear) {kept, is_taken} <= '0;
    end
  end
endmodule

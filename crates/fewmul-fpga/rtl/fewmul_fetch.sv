// Reads the program ahead, and puts its words together as instructions.
module fewmul_fetch
  import fewmul_isa::*;
  import fewmul_types::*;
(
    input  logic         clk,
    input  logic         clear,
    input  logic [31:0]  page,
    input  logic [31:0]  instructions,
    output burst_t       burst,
    input  logic         burst_taken,
    input  logic         word_valid,
    input  word_t        word,
    output logic         complete,
    output instruction_t instruction,
    input  logic         taken
);
  localparam int WORDS = $bits(instruction_t) / WORD_BITS;
  localparam int DEPTH = 2 * BURST;

  logic [27:0] requested;
  logic [31+$clog2(WORDS):0] unrequested;
  // The words that are on their way or in the queue.
  logic [$clog2(DEPTH):0] promised, count;
  logic [$clog2(WORDS):0] gathered;
  word_t head;

  wire pop = count != 0 && !complete;
  assign complete = gathered[$clog2(WORDS)];
  assign burst.valid = unrequested != 0 && promised <= $bits(promised)'(DEPTH - BURST);
  assign burst.address = bus_address(page, requested);
  assign burst.length = unrequested >> $clog2(BURST) != 0 ? length_t'(BURST) : length_t'(unrequested);

  fewmul_fifo #(WORD_BITS, DEPTH) words (.clk, .clear, .push(word_valid), .pushed(word), .pop, .head, .count);

  always_ff @(posedge clk) begin
    promised <= promised + (burst_taken ? {1'b0, burst.length} : '0) - $bits(promised)'(pop);
    if (burst_taken) begin
      requested <= requested + 28'(BURST);
      unrequested <= unrequested - $bits(unrequested)'(burst.length);
    end
    if (pop) begin
      instruction <= {head, instruction[$bits(instruction_t)-1:WORD_BITS]};
      gathered <= gathered + 1'b1;
    end
    if (taken) gathered <= '0;
    if (clear) begin
      {requested, promised, gathered} <= '0;
      unrequested <= {instructions, $clog2(WORDS)'(0)};
    end
  end
endmodule

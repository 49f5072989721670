// A short queue in LUT RAM, whose first entry can be read at once. DEPTH is a power of two.
module fewmul_fifo #(
    parameter int WIDTH = 1,
    parameter int DEPTH = 8
) (
    input  logic                   clk,
    input  logic                   clear,
    input  logic                   push,
    input  logic [      WIDTH-1:0] pushed,
    input  logic                   pop,
    output logic [      WIDTH-1:0] head,
    output logic [$clog2(DEPTH):0] count
);
  (* ram_style = "distributed" *) logic [WIDTH-1:0] entries[DEPTH];
  logic [$clog2(DEPTH)-1:0] first, free;

  assign head = entries[first];

  always_ff @(posedge clk) if (push) entries[free] <= pushed;

  always_ff @(posedge clk) begin
    if (push) free <= free + 1'b1;
    if (pop) first <= first + 1'b1;
    if (push != pop) count <= push ? count + 1'b1 : count - 1'b1;
    if (clear) {first, free, count} <= '0;
  end
endmodule

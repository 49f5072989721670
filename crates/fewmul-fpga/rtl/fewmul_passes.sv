// Shares one lane among several values, which go through it in as many passes.
module fewmul_passes #(
    parameter int COUNT = 2,
    parameter int WIDTH = 8
) (
    input  logic                        clk,
    input  logic                        loads,
    input  logic [COUNT-1:0][WIDTH-1:0] values,
    // High from the cycle after `loads` until the last result has come.
    input  logic                        enable,
    // Each of the values in turn, from the cycle after `loads`.
    output logic [WIDTH-1:0]            value,
    input  logic [      7:0]            result,
    // The last results, of which the earliest is the first.
    output logic [COUNT-1:0][      7:0] results
);
  logic [COUNT-1:0][WIDTH-1:0] waiting;

  assign value = waiting[0];

  always_ff @(posedge clk) begin
    if (loads) waiting <= values;
    else if (enable) waiting[COUNT-2:0] <= waiting[COUNT-1:1];
    if (enable) results <= {result, results[COUNT-1:1]};
  end
endmodule

// Keeps a value in step with a pipeline.
module fewmul_delay #(
    parameter int WIDTH  = 1,
    parameter int CYCLES = 1
) (
    input  logic             clk,
    input  logic [WIDTH-1:0] now,
    output logic [WIDTH-1:0] later
);
  logic [CYCLES-1:0][WIDTH-1:0] stages;

  always_ff @(posedge clk) stages <= (CYCLES * WIDTH)'({stages, now});
  assign later = stages[CYCLES-1];
endmodule

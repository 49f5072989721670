// Shifts right by up to three times STEP bits, keeps the lowest bits, and says what that has lost.
module fewmul_shifter #(
    parameter int WIDTH = 8,
    parameter int KEPT  = 4,
    parameter int STEP  = 1
) (
    input  logic signed [WIDTH-1:0] value,
    input  logic        [      1:0] steps,
    output logic signed [ KEPT-1:0] shifted,
    // A set bit has been shifted out, or what remains does not fit.
    output logic                    drops,
    output logic                    overflows
);
  logic [3:0][KEPT-1:0] choices;
  logic [3:0] dropping, overflowing;

  for (genvar i = 0; i < 4; i++) begin : g_choice
    wire signed [WIDTH-1:0] all = value >>> (i * STEP);

    assign choices[i] = all[KEPT-1:0];
    assign dropping[i] = (value & ~({WIDTH{1'b1}} << (i * STEP))) != 0;
    assign overflowing[i] = all != WIDTH'($signed(all[KEPT-1:0]));
  end

  assign {shifted, drops, overflows} = {choices[steps], dropping[steps], overflowing[steps]};
endmodule

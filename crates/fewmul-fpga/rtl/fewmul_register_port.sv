// An AXI-Lite slave that has one access under way in each direction.
module fewmul_register_port (
    input  logic        clk,
    input  logic        reset,
    input  logic        awvalid,
    output logic        awready,
    input  logic        wvalid,
    output logic        wready,
    output logic        bvalid,
    input  logic        bready,
    input  logic        arvalid,
    output logic        arready,
    output logic        rvalid,
    input  logic        rready,
    output logic [31:0] rdata,
    // The address and the data are on the bus in this cycle.
    output logic        writes,
    // That of the register whose address is on the bus.
    input  logic [31:0] value
);
  assign awready = writes;
  assign wready  = writes;
  assign arready = !rvalid;

  always_ff @(posedge clk) begin
    writes <= awvalid && wvalid && !writes && !bvalid;
    bvalid <= writes || bvalid && !bready;
    rvalid <= rvalid ? !rready : arvalid;
    if (!rvalid) rdata <= value;
    if (reset) {writes, bvalid, rvalid} <= '0;
  end
endmodule

// The AXI read channels, for instructions and for LOAD. All bursts have one ID, so they return in order.
module fewmul_reader
  import fewmul_isa::*;
  import fewmul_types::*;
(
    input  logic                    clk,
    input  logic                    reset,
    // It asks for no more, and drops what still comes.
    input  logic                    closing,
    output logic                    quiet,
    output logic                    fault,
    input  burst_t                  fetch_burst,
    output logic                    fetch_taken,
    output logic                    fetch_valid,
    input  burst_t                  load_burst,
    input  purpose_t                load_purpose,
    output logic                    load_taken,
    output logic                    load_valid,
    input  logic                    load_ready,
    // That of the word on the bus.
    output purpose_t                purpose,
    output logic                    arvalid,
    input  logic                    arready,
    output logic [ADDRESS_BITS-1:0] araddr,
    output logic [             7:0] arlen,
    input  logic                    rvalid,
    output logic                    rready,
    input  logic                    rerror,
    input  logic                    rlast
);
  logic [$clog2(MOST_BURSTS):0] outstanding;
  logic is_fetch;

  wire may_ask = !closing && (!arvalid || arready) && outstanding < $bits(outstanding)'(BURSTS);
  wire burst_t chosen = fetch_burst.valid ? fetch_burst : load_burst;
  wire asks = may_ask && chosen.valid;
  wire receives = rvalid && rready;
  assign fetch_taken = asks && fetch_burst.valid;
  assign load_taken = asks && !fetch_burst.valid;
  assign quiet = outstanding == 0;
  assign rready = !quiet && (closing || is_fetch || load_ready);
  assign fetch_valid = receives && is_fetch;
  assign load_valid = receives && !is_fetch;
  assign fault = receives && rerror;

  fewmul_fifo #($bits(purpose_t) + 1, MOST_BURSTS) purposes (
      .clk,
      .clear(reset),
      .push(asks),
      .pushed({fetch_burst.valid, load_purpose}),
      .pop(receives && rlast),
      .head({is_fetch, purpose}),
      .count(outstanding)
  );

  always_ff @(posedge clk) begin
    if (arready) arvalid <= 1'b0;
    if (asks) {arvalid, araddr, arlen} <= {1'b1, chosen.address, 8'(chosen.length) - 8'd1};
    if (reset) arvalid <= 1'b0;
  end
endmodule

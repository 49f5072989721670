// The AXI write channels. A burst is complete when the memory has answered it.
module fewmul_writer
  import fewmul_isa::*;
  import fewmul_types::*;
(
    input  logic                    clk,
    input  logic                    reset,
    // It opens no more bursts, and ends the open ones with beats that write nothing.
    input  logic                    closing,
    output logic                    quiet,
    output logic                    fault,
    input  burst_t                  burst,
    input  ending_t                 burst_ending,
    output logic                    burst_taken,
    input  logic                    word_valid,
    input  word_t                   word,
    output logic                    word_taken,
    output ending_t                 ending,
    output logic                    awvalid,
    input  logic                    awready,
    output logic [ADDRESS_BITS-1:0] awaddr,
    output logic [             7:0] awlen,
    output logic                    wvalid,
    input  logic                    wready,
    output word_t                   wdata,
    output logic [    CHANNELS-1:0] wstrb,
    output logic                    wlast,
    input  logic                    bvalid,
    output logic                    bready,
    input  logic                    berror
);
  logic [$clog2(MOST_BURSTS):0] unsent, unanswered;
  length_t length, beat;
  ending_t oldest;

  wire answers = bvalid && bready;
  wire burst_ends = beat == length;
  assign burst_taken = burst.valid && !closing && (!awvalid || awready) &&
      unanswered < $bits(unanswered)'(BURSTS);
  assign word_taken = unsent != 0 && (word_valid || closing) && (!wvalid || wready);
  assign quiet = unanswered == 0;
  assign bready = !quiet;
  assign fault = answers && berror;

  fewmul_fifo #($bits(length_t), MOST_BURSTS) lengths (
      .clk,
      .clear(reset),
      .push(burst_taken),
      .pushed(burst.length),
      .pop(word_taken && burst_ends),
      .head(length),
      .count(unsent)
  );

  fewmul_fifo #($bits(ending_t), MOST_BURSTS) endings (
      .clk,
      .clear(reset),
      .push(burst_taken),
      .pushed(burst_ending),
      .pop(answers),
      .head(oldest),
      .count(unanswered)
  );

  always_ff @(posedge clk) begin
    ending <= answers ? oldest : '0;
    if (awready) awvalid <= 1'b0;
    if (burst_taken) {awvalid, awaddr, awlen} <= {1'b1, burst.address, 8'(burst.length) - 8'd1};
    if (wready) wvalid <= 1'b0;
    if (word_taken) begin
      {wvalid, wlast} <= {1'b1, burst_ends};
      wdata <= word;
      wstrb <= closing ? '0 : '1;
      beat <= burst_ends ? 1 : beat + 1'b1;
    end
    if (reset) {awvalid, wvalid, beat} <= {2'b00, length_t'(1)};
  end
endmodule

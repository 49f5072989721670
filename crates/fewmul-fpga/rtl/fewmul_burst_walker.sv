// Cuts a transfer into bursts, none of which crosses a page.
module fewmul_burst_walker
  import fewmul_isa::*;
  import fewmul_types::*;
(
    input  logic        clk,
    input  logic        clear,
    input  logic        start,
    input  transfer_t   transfer,
    input  engines_t    signals,
    input  logic [31:0] constants_page,
    input  logic [31:0] activations_page,
    output logic        ready,
    output burst_t      burst,
    output purpose_t    purpose,
    input  logic        taken
);
  localparam int PAGE_BITS = $clog2(PAGE / CHANNELS);

  logic [27:0] plane_start, row_start, address;
  logic [19:0] planes_left, rows_left, words_left, place;
  logic row_ends;

  wire [PAGE_BITS:0] in_page = {1'b1, PAGE_BITS'(0)} - {1'b0, address[PAGE_BITS-1:0]};
  wire length_t most = in_page >> $clog2(BURST) != 0 ? length_t'(BURST) : length_t'(in_page);
  wire plane_ends = row_ends && rows_left == 1;
  wire all_ends = plane_ends && planes_left == 1;
  assign purpose = '{buffer: transfer.buffer, place: place, ending: '{finishes: all_ends, signals: signals}};

  always_ff @(posedge clk) begin
    if (start) begin
      ready <= 1'b0;
      {plane_start, row_start, address} <= {3{transfer.address}};
      {planes_left, rows_left, words_left} <= {transfer.planes, transfer.rows, transfer.words};
      place <= transfer.place;
    end else if (!ready && !burst.valid) begin
      // Measuring a burst and going past it take a cycle each.
      burst.valid <= 1'b1;
      burst.address <= bus_address(
          transfer.region == REGION_CONSTANTS ? constants_page : activations_page, address
      );
      row_ends <= words_left <= 20'(most);
      burst.length <= words_left <= 20'(most) ? length_t'(words_left) : most;
    end else if (taken) begin
      burst.valid <= 1'b0;
      ready <= all_ends;
      place <= place + 20'(burst.length);
      words_left <= row_ends ? transfer.words : words_left - 20'(burst.length);
      if (plane_ends) begin
        {plane_start, row_start, address} <= {3{plane_start + transfer.plane_pitch}};
        {planes_left, rows_left} <= {planes_left - 1'b1, transfer.rows};
      end else if (row_ends) begin
        {row_start, address} <= {2{row_start + transfer.row_pitch}};
        rows_left <= rows_left - 1'b1;
      end else address <= address + 28'(burst.length);
    end
    if (clear) {ready, burst.valid} <= 2'b10;
  end
endmodule

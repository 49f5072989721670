// CONV, POOL and ELTWISE, with the buffers that they work in.
module fewmul_engines
  import fewmul_isa::*;
  import fewmul_types::*;
(
    input  logic                               clk,
    input  logic                               clear,
    input  logic [ENGINE_ELTWISE:ENGINE_CONV]  start,
    input  logic [ENGINE_POOL:ENGINE_CONV]     busy,
    output logic [ENGINE_ELTWISE:ENGINE_CONV]  finished,
    input  conv_t                              conv,
    input  pool_t                              pool,
    input  eltwise_t                           eltwise,
    // LOAD's and SAVE's way to the buffers.
    input  request_t                           load_request,
    output logic                               load_granted,
    input  logic                               writes_weights,
    input  logic                               writes_biases,
    input  logic                               writes_tables,
    input  logic [19:0]                        load_place,
    input  line_t                              load_line,
    input  request_t                           save_request,
    output logic                               save_granted,
    output line_t                              shared_line
);
  request_t requests[ENGINES];
  line_t results[ENGINES];
  wide_line_t conv_line;
  engines_t granted;
  logic [CONV_PIXELS-1:0] conv_wanted;
  place_t conv_first;
  logic [$clog2(WEIGHT_WORDS/CHANNELS)-1:0] weight_row;
  logic [$clog2(BIAS_WORDS/PASS_WORDS)-1:0] bias_row;
  word_t weights[CHANNELS], biases[PASS_WORDS];

  assign {requests[ENGINE_LOAD], results[ENGINE_LOAD]} = {load_request, load_line};
  assign {requests[ENGINE_SAVE], results[ENGINE_SAVE]} = {save_request, line_t'(0)};
  assign {load_granted, save_granted} = {granted[ENGINE_LOAD], granted[ENGINE_SAVE]};
  // CONV is always granted.
  wire unused = ^{granted[ENGINE_CONV], load_place};

  fewmul_feature_buffer feature_buffer (
      .clk,
      .own_wanted(conv_wanted),
      .own_first(conv_first),
      .own_stride(conv.window.stride_x),
      .own_line(conv_line),
      .requests,
      .results,
      .granted,
      .shared_line
  );

  fewmul_constant_buffer #(WEIGHT_WORDS, CHANNELS) weight_buffer (
      .clk,
      .writes(writes_weights),
      .place(load_place[$clog2(WEIGHT_WORDS)-1:0]),
      .written(load_line[0]),
      .row(weight_row),
      .words(weights)
  );

  fewmul_constant_buffer #(BIAS_WORDS, PASS_WORDS) bias_buffer (
      .clk,
      .writes(writes_biases),
      .place(load_place[$clog2(BIAS_WORDS)-1:0]),
      .written(load_line[0]),
      .row(bias_row),
      .words(biases)
  );

  fewmul_conv conv_engine (
      .clk,
      .clear,
      .start(start[ENGINE_CONV]),
      .operation(conv),
      .busy(busy[ENGINE_CONV]),
      .finished(finished[ENGINE_CONV]),
      .wanted(conv_wanted),
      .first(conv_first),
      .line(conv_line),
      .weight_row,
      .weights,
      .bias_row,
      .biases,
      .writes_tables,
      .table_place(load_place[$clog2(TABLES*TABLE_WORDS)-1:0]),
      .table_entries(load_line[0][8*ENTRIES_IN_WORD-1:0]),
      .request(requests[ENGINE_CONV]),
      .results(results[ENGINE_CONV])
  );

  fewmul_pool pool_engine (
      .clk,
      .clear,
      .start(start[ENGINE_POOL]),
      .operation(pool),
      .busy(busy[ENGINE_POOL]),
      .finished(finished[ENGINE_POOL]),
      .request(requests[ENGINE_POOL]),
      .granted(granted[ENGINE_POOL]),
      .line(shared_line),
      .results(results[ENGINE_POOL])
  );

  fewmul_eltwise eltwise_engine (
      .clk,
      .clear,
      .start(start[ENGINE_ELTWISE]),
      .operation(eltwise),
      .finished(finished[ENGINE_ELTWISE]),
      .request(requests[ENGINE_ELTWISE]),
      .granted(granted[ENGINE_ELTWISE]),
      .line(shared_line),
      .results(results[ENGINE_ELTWISE])
  );
endmodule

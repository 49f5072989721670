// Hands each instruction to its engine's queue, or stops the core.
module fewmul_dispatch
  import fewmul_isa::*;
  import fewmul_types::*;
(
    input  logic                 clk,
    input  logic                 clear,
    input  logic                 complete,
    input  logic [          5:0] opcode,
    input  logic [BODY_BITS-1:0] body,
    output logic                 taken,
    input  engines_t             full,
    input  engines_t             idle,
    output engines_t             push,
    // STATUS_RUNNING, unless the core is to stop.
    output status_t              verdict
);
  // An instruction is looked at for a cycle.
  logic is_checked, is_legal, is_foreign, is_end;
  engines_t engine;

  // A count of 0 would keep an engine going round all its values.
  function automatic logic is_transfer(transfer_t own);
    logic unused_fields = ^own;
    return own.planes != 0 && own.rows != 0 && own.words != 0;
  endfunction

  function automatic logic is_target(target_t own, logic [4:0] most_pixels);
    logic unused_fields = ^own;
    return own.planes != 0 && own.rows != 0 && own.columns != 0 && own.pixels != 0 &&
        own.pixels <= most_pixels;
  endfunction

  function automatic logic is_window(window_t own);
    logic unused_fields = ^own;
    return own.kernel_y != 0 && own.kernel_x != 0;
  endfunction

  begin_t as_begin;
  save_t as_save;
  conv_t as_conv;
  pool_t as_pool;
  assign as_begin = body[$bits(begin_t)-1:0];
  assign as_save  = body[$bits(save_t)-1:0];
  assign as_conv  = body[$bits(conv_t)-1:0];
  assign as_pool  = body[$bits(pool_t)-1:0];
  wire unused_fields = ^{as_begin, as_conv, as_pool};

  always_ff @(posedge clk) begin
    is_checked <= complete && !taken && !clear;
    is_foreign <= opcode == OPCODE_BEGIN && as_begin.core != THIS_CORE;
    is_end <= opcode == OPCODE_END;
    engine <= '0;
    unique case (opcode)
      OPCODE_BEGIN: is_legal <= body >> $bits(begin_t) == 0;
      OPCODE_LOAD: begin
        engine[ENGINE_LOAD] <= 1'b1;
        is_legal <= body >> $bits(load_t) == 0 && is_transfer(as_save.transfer);
      end
      OPCODE_SAVE: begin
        engine[ENGINE_SAVE] <= 1'b1;
        is_legal <= body >> $bits(save_t) == 0 && is_transfer(as_save.transfer) &&
            as_save.transfer.buffer == BUFFER_FEATURES && as_save.transfer.region == REGION_ACTIVATIONS;
      end
      OPCODE_CONV: begin
        engine[ENGINE_CONV] <= 1'b1;
        is_legal <= body >> $bits(conv_t) == 0 && is_target(as_conv.target, 5'(PIXELS)) &&
            is_window(as_conv.window) && as_conv.filters.depth != 0;
      end
      OPCODE_POOL: begin
        engine[ENGINE_POOL] <= 1'b1;
        is_legal <= body >> $bits(pool_t) == 0 && is_target(as_pool.target, 5'(LANE_PIXELS)) &&
            is_window(as_pool.window);
      end
      OPCODE_ELTWISE: begin
        engine[ENGINE_ELTWISE] <= 1'b1;
        is_legal <= body >> $bits(eltwise_t) == 0 && is_target(as_pool.target, 5'(LANE_PIXELS));
      end
      OPCODE_END: is_legal <= body == 0;
      default: is_legal <= 1'b0;
    endcase
  end

  assign taken = is_checked && is_legal && !is_foreign && (engine & full) == 0 && (!is_end || &idle);
  assign push  = taken ? engine : '0;

  always_comb begin
    verdict = STATUS_RUNNING;
    if (is_checked && !is_legal) verdict = STATUS_ILLEGAL;
    else if (is_checked && is_foreign) verdict = STATUS_WRONG_CORE;
    else if (taken && is_end) verdict = STATUS_DONE;
  end
endmodule

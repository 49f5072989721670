// What the modules hand to each other. fewmul_isa, which `fewmul rtl` writes, has the sizes and the
// instructions' fields.
package fewmul_types;
  import fewmul_isa::*;

  localparam int WORD_BITS = 8 * CHANNELS;
  localparam int BANKS = 2 * PIXELS;
  // The pixels that POOL and ELTWISE take at once.
  localparam int LANE_PIXELS = LANES / CHANNELS;
  // The pixels that CONV reads at once: a line's, and the further neighbours of a depthwise step.
  localparam int CONV_PIXELS = PIXELS + MOST_NEIGHBOURS - 1;
  // The depthwise steps that share a row of weights.
  localparam int SLOTS = CHANNELS / STEP_BYTES;
  // The words with the biases of one of CONV's passes. A filter has 8 bytes.
  localparam int PASS_WORDS = 8 / PASSES;
  localparam int TABLE_WORDS = 256 / ENTRIES_IN_WORD;
  // From a granted read of the feature buffer to its line.
  localparam int READ_LATENCY = 5;
  localparam int ADDRESS_BITS = 32 + $clog2(PAGE);

  typedef logic [WORD_BITS-1:0] word_t;
  typedef word_t [PIXELS-1:0] line_t;
  typedef word_t [CONV_PIXELS-1:0] wide_line_t;
  // Which of the depthwise steps in a row of weights.
  typedef logic [(SLOTS > 1 ? $clog2(SLOTS) : 1)-1:0] slot_t;
  typedef logic [ENGINES-1:0] engines_t;
  // A word's position in the feature buffer. Sums of them wrap around.
  typedef logic [$clog2(FEATURE_WORDS)-1:0] place_t;
  // The words of a burst, from 1.
  typedef logic [$clog2(BURST):0] length_t;

  // Evenly spaced words of the feature buffer, each in a bank of its own.
  typedef struct packed {
    logic [PIXELS-1:0] mask;
    place_t first;
    logic [7:0] stride;
  } span_t;

  // How an exact result becomes a byte. It stays for a whole instruction.
  typedef struct packed {
    logic halves_up;
    logic signed [7:0] zero;
    logic signed [7:0] low;
    logic signed [7:0] high;
  } stage_t;

  // An engine's wish for the feature buffer's shared port.
  typedef struct packed {
    logic valid;
    logic writes;
    span_t span;
  } request_t;

  // How the loops over planes, rows and lines go on in this cycle.
  typedef struct packed {
    logic start;
    logic advance;
    logic row_ends;
    logic plane_ends;
  } move_t;

  // One tap of one line of results.
  typedef struct packed {
    logic valid;
    logic line_starts;
    logic line_ends;
    logic plane_ends;
    logic all_ends;
    span_t target;
  } step_t;

  // What happens when a burst is complete.
  typedef struct packed {
    logic finishes;
    engines_t signals;
  } ending_t;

  // Where the words of a read burst go.
  typedef struct packed {
    logic [1:0] buffer;
    logic [19:0] place;
    ending_t ending;
  } purpose_t;

  typedef struct packed {
    logic valid;
    logic [ADDRESS_BITS-1:0] address;
    length_t length;
  } burst_t;

  // A small constant times `value`, by shifts, so that it takes no DSP.
  function automatic logic [12:0] multiple(logic [7:0] value, logic [4:0] factor);
    multiple = '0;
    for (int b = 0; b < 5; b++) if (factor[b]) multiple += 13'(value) << b;
  endfunction

  function automatic logic [ADDRESS_BITS-1:0] bus_address(logic [31:0] page, logic [27:0] word);
    return {page, $clog2(PAGE)'(0)} + (ADDRESS_BITS'(word) << $clog2(CHANNELS));
  endfunction
endpackage

; A program of version 1 in which each engine meets halves. That version's assembler made version1.bin of it,
; and its simulator left version1.out in the first words of the activations.
begin version=1 pixels=4 channels=8 lanes=16 feature_words=2048 weight_words=1024 bias_words=128 constant_words=16 activation_words=64
load buffer=weights region=constants planes=1 rows=1 words=8
load buffer=biases region=constants address=8 planes=1 rows=1 words=8
load region=activations planes=1 rows=1 words=64 signal=conv,pool,eltwise
conv wait=load signal=save height=8 width=8 kernel_y=1 kernel_x=1 stride_y=2 stride_x=2 dilation_y=1 dilation_x=1 zero=3 depth=1 target=64 planes=1 rows=4 row_pitch=4 columns=4 column_pitch=1 pixels=4 low=-128 high=127
pool wait=load signal=save height=8 width=8 kernel_y=2 kernel_x=2 stride_y=2 stride_x=2 dilation_y=1 dilation_x=1 zero=-5 sums=1 multiplier=1 shift=2 target=80 planes=1 rows=4 row_pitch=4 columns=4 column_pitch=1 pixels=2 low=-128 high=127
eltwise wait=load a_multiplier=0x20000 b=16 b_multiplier=0x10000 offset=0x60000 target=96 planes=1 rows=1 columns=16 column_pitch=1 pixels=2 low=-128 high=127
eltwise a_multiplier=0x20000 b=32 b_multiplier=0x8001 target=112 planes=1 rows=1 columns=15 column_pitch=1 pixels=2 low=-128 high=127
eltwise signal=save a_multiplier=0x3ffffff offset=-34359738368 target=127 planes=1 rows=1 columns=1 column_pitch=1 pixels=1 low=-100 high=127
save wait=conv,pool,eltwise region=activations place=64 planes=1 rows=1 words=64
end

# Builds a bitstream with one core for the Kria K26. This script is untested: it has never been run.
#
#   fewmul rtl -o core && cd core && vivado -mode batch -source kria.tcl -tclargs 300
#
# The argument is the clock in MHz. The results are fewmul.bin, fewmul.dts and two reports.
set megahertz [expr {$argc > 0 ? [lindex $argv 0] : 300}]
if {![string is double -strict $megahertz] || $megahertz < 10 || $megahertz > 333.34} {
    error "the clock is '$megahertz', but must be from 10 to 333 MHz, the limit of the processor's ports"
}
set part xck26-sfvc784-2LV-c
set registers 0xa0000000
# pl_clk0 is a PLL of 1000 MHz divided by a whole number, which gives 250 or 333 MHz and nothing between.
# So it keeps the rate that the boot firmware gives it, and an MMCM makes the core's clock from that.
set reference_megahertz 100

# Joins the pins into one net. The first one drives it.
proc connect {driver args} {
    foreach pin $args {
        connect_bd_net [get_bd_pins $driver] [get_bd_pins $pin]
    }
}

# Joins two AXI ports through a SmartConnect, which converts between their widths and protocols.
proc bridge {name master slave} {
    set cell [create_bd_cell -type ip -vlnv xilinx.com:ip:smartconnect $name]
    set_property -dict {CONFIG.NUM_SI 1 CONFIG.NUM_MI 1} $cell
    connect_bd_intf_net [get_bd_intf_pins $master] [get_bd_intf_pins $name/S00_AXI]
    connect_bd_intf_net [get_bd_intf_pins $name/M00_AXI] [get_bd_intf_pins $slave]
}

create_project -force fewmul build/fewmul -part $part
set_property board_part [get_board_parts -latest_file_version *:k26c:*] [current_project]
set list [open files.f]
add_files -norecurse [concat [read $list] fewmul_top.v]
close $list
update_compile_order -fileset sources_1
create_bd_design system

set ps [create_bd_cell -type ip -vlnv xilinx.com:ip:zynq_ultra_ps_e ps]
apply_bd_automation -rule xilinx.com:bd_rule:zynq_ultra_ps_e -config {apply_board_preset 1} $ps
# GP0 is M_AXI_HPM0_FPD, and the slave GP2 is S_AXI_HP0_FPD.
set_property -dict [list \
    CONFIG.PSU__USE__M_AXI_GP0 1 CONFIG.PSU__MAXIGP0__DATA_WIDTH 128 \
    CONFIG.PSU__USE__M_AXI_GP1 0 CONFIG.PSU__USE__M_AXI_GP2 0 \
    CONFIG.PSU__USE__S_AXI_GP2 1 CONFIG.PSU__SAXIGP2__DATA_WIDTH 128 CONFIG.PSU__USE__IRQ0 1 \
    CONFIG.PSU__CRL_APB__PL0_REF_CTRL__FREQMHZ $reference_megahertz] $ps
create_bd_cell -type module -reference fewmul_top core

set mmcm [create_bd_cell -type ip -vlnv xilinx.com:ip:clk_wiz mmcm]
set_property -dict [list \
    CONFIG.PRIM_SOURCE Global_buffer CONFIG.CLKOUT1_REQUESTED_OUT_FREQ $megahertz \
    CONFIG.USE_LOCKED true CONFIG.RESET_TYPE ACTIVE_LOW CONFIG.RESET_PORT resetn] $mmcm
# It holds everything in reset until the MMCM has locked.
create_bd_cell -type ip -vlnv xilinx.com:ip:proc_sys_reset resets

bridge to_registers ps/M_AXI_HPM0_FPD core/s_axi
bridge to_memory core/m_axi ps/S_AXI_HP0_FPD
connect ps/pl_clk0 mmcm/clk_in1
connect mmcm/clk_out1 core/aclk to_registers/aclk to_memory/aclk resets/slowest_sync_clk \
    ps/maxihpm0_fpd_aclk ps/saxihp0_fpd_aclk
connect ps/pl_resetn0 mmcm/resetn resets/ext_reset_in
connect mmcm/locked resets/dcm_locked
connect resets/interconnect_aresetn to_registers/aresetn to_memory/aresetn
connect resets/peripheral_aresetn core/aresetn
connect core/irq ps/pl_ps_irq0

assign_bd_address -offset $registers -range 4K \
    -target_address_space [get_bd_addr_spaces ps/Data] [get_bd_addr_segs core/s_axi/reg0]
# u-dma-buf allocates at 32-bit addresses, so the core needs only the lower 2 GiB of the DDR.
assign_bd_address -offset 0 -range 2G \
    -target_address_space [get_bd_addr_spaces core/m_axi] [get_bd_addr_segs ps/SAXIGP2/HP0_DDR_LOW]
validate_bd_design
save_bd_design
# The MMCM's ratios may miss the request, and validation has worked out what they give.
set megahertz [format %.3f [expr {[get_property CONFIG.FREQ_HZ [get_bd_pins mmcm/clk_out1]] / 1e6}]]
puts "the core's clock is $megahertz MHz"

add_files [make_wrapper -top -files [get_files system.bd]]
set_property top system_wrapper [current_fileset]
set_property steps.write_bitstream.args.bin_file true [get_runs impl_1]
launch_runs impl_1 -to_step write_bitstream -jobs 4
wait_on_run impl_1
if {[get_property progress [get_runs impl_1]] ne "100%"} {
    error "the build has failed; see the logs in build/fewmul/fewmul.runs"
}
open_run impl_1
report_utilization -file utilization.txt
report_timing_summary -file timing.txt
if {[get_property slack [get_timing_paths]] < 0} {
    error "the core does not reach $megahertz MHz; see timing.txt, and try a slower clock"
}
file copy -force build/fewmul/fewmul.runs/impl_1/system_wrapper.bin fewmul.bin

# The first of pl_ps_irq0 is shared interrupt 89, and clock 71 is pl_clk0. The ports keep the last
# design's widths unless they are set: entries 4 and 5 make HP0 128 bits wide, and entry 14 HPM0.
# Depending on its version, the kernel pulses pl_resetn0 for the FPGA's node or for the ports'. That one
# follows the clock's, so that the MMCM leaves its reset with its input running.
set reference_hertz [expr {$reference_megahertz * 1000000}]
set overlay [open fewmul.dts w]
puts $overlay [subst -nobackslashes -nocommands {/dts-v1/;
/plugin/;

&fpga_full {
    firmware-name = "fewmul.bin";
    resets = <&zynqmp_reset 116>;
};

&amba {
    #address-cells = <2>;
    #size-cells = <2>;

    fewmul-clock {
        compatible = "xlnx,fclk";
        #clock-cells = <0>;
        clocks = <&zynqmp_clk 71>;
        assigned-clocks = <&zynqmp_clk 71>;
        assigned-clock-rates = <$reference_hertz>;
    };

    fewmul-ports {
        compatible = "xlnx,afi-fpga";
        config-afi = <4 0>, <5 0>, <14 0xa00>;
        resets = <&zynqmp_reset 116>;
    };

    fewmul@a0000000 {
        compatible = "generic-uio";
        reg = <0 $registers 0 0x1000>;
        interrupt-parent = <&gic>;
        interrupts = <0 89 4>;
    };

    fewmul-buffer {
        compatible = "ikwzm,u-dma-buf";
        device-name = "fewmul";
        size = <0x10000000>;
    };
};}]
close $overlay
puts "wrote fewmul.bin and fewmul.dts, for $megahertz MHz"

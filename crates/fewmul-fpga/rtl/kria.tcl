# Builds a bitstream with one core for the Kria K26. This script is untested: it has never been run.
#
#   fewmul rtl -o core && cd core && vivado -mode batch -source kria.tcl -tclargs 300
#
# The argument is the clock in MHz. The results are fewmul.bin, fewmul.dts and two reports.
set megahertz [expr {$argc > 0 ? [lindex $argv 0] : 300}]
set part xck26-sfvc784-2LV-c
set registers 0xa0000000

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
    CONFIG.PSU__CRL_APB__PL0_REF_CTRL__FREQMHZ $megahertz] $ps
create_bd_cell -type module -reference fewmul_top core
# The dividers may miss the request. Linux has to set the rate that is timed here.
set megahertz [get_property CONFIG.PSU__CRL_APB__PL0_REF_CTRL__ACT_FREQMHZ $ps]
set hertz [expr {round($megahertz * 1e6)}]

apply_bd_automation -rule xilinx.com:bd_rule:axi4 \
    -config {Master /ps/M_AXI_HPM0_FPD Clk Auto} [get_bd_intf_pins core/s_axi]
apply_bd_automation -rule xilinx.com:bd_rule:axi4 \
    -config {Master /core/m_axi Clk Auto} [get_bd_intf_pins ps/S_AXI_HP0_FPD]
connect_bd_net [get_bd_pins core/irq] [get_bd_pins ps/pl_ps_irq0]
assign_bd_address
assign_bd_address -force -offset $registers -range 4K [get_bd_addr_segs core/s_axi/*]
validate_bd_design
save_bd_design

add_files [make_wrapper -top -files [get_files system.bd]]
set_property top system_wrapper [current_fileset]
set_property steps.write_bitstream.args.bin_file true [get_runs impl_1]
launch_runs impl_1 -to_step write_bitstream -jobs 4
wait_on_run impl_1
open_run impl_1
report_utilization -file utilization.txt
report_timing_summary -file timing.txt
if {[get_property slack [get_timing_paths]] < 0} {
    error "the core does not reach $megahertz MHz; see timing.txt, and try a slower clock"
}
file copy -force build/fewmul/fewmul.runs/impl_1/system_wrapper.bin fewmul.bin

# The first of pl_ps_irq0 is shared interrupt 89, and clock 71 is pl_clk0. The ports keep the last
# design's widths unless they are set: entries 4 and 5 make HP0 128 bits wide, and entry 14 HPM0.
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

    fewmul-ports {
        compatible = "xlnx,afi-fpga";
        config-afi = <4 0>, <5 0>, <14 0xa00>;
    };

    fewmul-clock {
        compatible = "xlnx,fclk";
        #clock-cells = <0>;
        clocks = <&zynqmp_clk 71>;
        assigned-clocks = <&zynqmp_clk 71>;
        assigned-clock-rates = <$hertz>;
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

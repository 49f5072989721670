//! Memory, traffic, tuning, and the check on first use.

use std::sync::Arc;

use fewmul_compiler::{DeviceError, Failure, Goal, Plan};
use fewmul_gpu::{Driver, Emulator, Format, Gpu, Hardware, Target};
use fewmul_ir::{Budget, Fault, ops::Activation};

use super::watched::{PLENTY, watched, watching};
use crate::harness::*;

fn layers(count: usize, channels: usize, side: usize) -> Net {
    let mut net = Net::default();
    let mut y = net.input(&[1, channels, side, side]);
    for _ in 0..count {
        y = net.conv(y, channels, channels, 3);
        y = net.op(Activation::RELU, &[y]);
    }
    net.output(y);
    net
}

fn preferring(algorithm: &str) -> Goal<'_> {
    Goal { preferred: Some(algorithm.parse().unwrap()), ..Goal::default() }
}

#[test]
fn a_first_run_is_launches_between_one_copy_each_way_and_all_is_given_back() {
    let ((device, driver), net) = (watched(Emulator::NAME, PLENTY, ""), layers(3, 16, 8));
    let gpu = Gpu::new(device, Format::Fp16, false).unwrap();
    let first = plan(&net, &gpu, preferring("winograd-f2-fused"), Budget::UNLIMITED).unwrap();
    driver.take_log();
    assert_matches(&net, &run(&net, &first).unwrap(), 5e-3);
    let launches = ["winograd_fused", "winograd_energy", "winograd_mend"].repeat(3);
    assert_eq!(
        driver.take_log(),
        [&["allocate", "copy up", "elementwise"], &launches[..], &["copy down", "wait"]].concat()
    );

    let second = plan(&net, &gpu, preferring("winograd-f2-unfused"), Budget::UNLIMITED).unwrap();
    assert!(!driver.take_log().contains(&"pack"), "the plans share their weights");
    drop((first, second, gpu));
    assert_eq!(driver.free_bytes().unwrap(), PLENTY);
}

#[test]
fn the_fused_form_allocates_no_transformed_activations() {
    let (net, map) = (layers(1, 64, 16), 64 * 16 * 16);
    let used = |algorithm| {
        let (device, driver) = watched(Emulator::NAME, PLENTY, "");
        let plan = plan(
            &net,
            &Gpu::new(device, Format::Fp16, false).unwrap(),
            preferring(algorithm),
            Budget::UNLIMITED,
        )
        .unwrap();
        run(&net, &plan).unwrap();
        PLENTY - driver.free_bytes().unwrap()
    };
    // The input arrives in fp32 and is rounded, and the output takes its place. One float is the filter's scale.
    // The guard takes the untransformed filter with its scale, and a float for each channel and each pixel.
    let maps = 4 * map + 2 * map + 4 + (2 * 9 * 64 * 64 + 4 + 4 * 64 + 4 * 16 * 16);
    assert_eq!(used("winograd-f2-fused"), maps + 2 * 16 * 64 * 64);
    assert_eq!(used("winograd-f4-fused"), maps + 2 * 36 * 64 * 64);
    assert!(used("winograd-f2-unfused") >= 2 * 16 * 64 * 64 + 4 * map * (2 + 4));
}

#[test]
fn trading_across_lanes_spares_shared_and_global_memory() {
    let net = layers(1, 64, 16);
    for target in ["sm_90", "gfx942"] {
        let [lanes, shared, private] = ["lanes", "shared", "private"]
            .map(|by| check(&net, target, Format::Fp32, Some(&format!("winograd-f2-{by}"))).1);
        assert_eq!((shared.lane_bytes, private.lane_bytes), (0, 0));
        assert!(lanes.lane_bytes > 0);
        assert_eq!(shared.shared_bytes, lanes.shared_bytes + 2 * lanes.lane_bytes);
        assert!(
            private.shared_bytes > 2 * lanes.shared_bytes
                && private.global_read_bytes > lanes.global_read_bytes
        );
    }
}

#[test]
fn the_search_gives_up_speed_to_fit_the_device_and_refuses_what_cannot() {
    let net = layers(2, 64, 16);
    let within = |memory_bytes, is_limited, budget| {
        let (device, driver) = watched(Emulator::NAME, memory_bytes, "");
        let outcome = plan(
            &net,
            &Gpu::new(device, Format::Fp32, is_limited).unwrap(),
            preferring("winograd"),
            budget,
        );
        (outcome, driver)
    };
    let (roomy, driver) = within(PLENTY, false, Budget::UNLIMITED);
    run(&net, roomy.as_ref().unwrap()).unwrap();
    let tight = PLENTY - driver.free_bytes().unwrap() - 1;
    for (plan, _) in
        [within(tight, false, Budget::UNLIMITED), within(PLENTY, true, Budget::new(tight))]
    {
        assert_matches(&net, &run(&net, &plan.unwrap()).unwrap(), 2e-5);
    }
    let (refusal, driver) = within(100_000, false, Budget::UNLIMITED);
    assert!(matches!(refusal, Err(Failure::Plan(Fault::Memory { limit: 100_000, .. }))));
    assert_eq!(driver.take_log(), [""; 0]);
}

#[test]
fn memory_that_another_user_took_is_an_error_and_a_later_run_works() {
    let ((device, driver), net) = (watched(Emulator::NAME, 1 << 20, ""), layers(1, 16, 8));
    let plan = plan(
        &net,
        &Gpu::new(device, Format::Fp32, false).unwrap(),
        Goal::default(),
        Budget::UNLIMITED,
    )
    .unwrap();
    let rest = driver.allocate(driver.free_bytes().unwrap()).unwrap();
    assert!(matches!(
        run(&net, &plan),
        Err(Failure::Device(DeviceError::OutOfMemory { bytes: Some(_) }))
    ));
    driver.free(rest).unwrap();
    assert_matches(&net, &run(&net, &plan).unwrap(), 2e-5);
}

#[test]
fn a_real_device_checks_each_algorithm_once_and_refuses_one_that_is_wrong() {
    let ((device, driver), net) = (watched("cuda", PLENTY, "winograd_lanes"), layers(1, 16, 8));
    let attempt = |algorithm| {
        plan(
            &net,
            &Gpu::new(Arc::clone(&device), Format::Fp32, false).unwrap(),
            preferring(algorithm),
            Budget::UNLIMITED,
        )
    };
    attempt("direct").unwrap();
    assert!(driver.take_log().contains(&"product"));
    attempt("direct").unwrap();
    assert!(!driver.take_log().contains(&"product"));
    for _ in 0..2 {
        let Err(Failure::Device(DeviceError::WrongResult(message))) = attempt("winograd-f2-lanes")
        else {
            panic!("it was trusted")
        };
        assert!(
            message.contains("winograd-f2-lanes") && message.contains("selftest --device cuda")
        );
    }
}

#[test]
fn tuning_goes_by_the_clock_of_the_device() {
    let ((device, _), net) = (watched(Emulator::NAME, PLENTY, ""), layers(1, 16, 8));
    let gpu = Gpu::new(device, Format::Fp32, false).unwrap();
    let chosen = |goal| {
        let plan = plan(&net, &gpu, goal, Budget::UNLIMITED).unwrap();
        assert_matches(&net, &run(&net, &plan).unwrap(), 2e-5);
        plan.steps().next().unwrap().algorithm.clone()
    };
    let untuned = chosen(preferring("winograd"));
    assert!(["lanes", "shared", "private"].iter().any(|by| untuned.ends_with(by)), "{untuned}");
    let tuned = chosen(Goal { tuning: Some(&|_| {}), ..preferring("winograd") });
    assert!(tuned.ends_with("unfused"), "{tuned}");
}

#[test]
fn unfused_winograd_takes_chunks_only_where_they_pay_and_compiles_them_once() {
    let (net, goal) = (layers(1, 16, 64), || preferring("winograd-f2-unfused"));
    // One multiprocessor with slow memory, for which this layer is large.
    let with_cache = |cache_bytes| {
        let typical = Hardware::typical(Target::named("sm_90").unwrap());
        let hardware =
            Hardware { cache_bytes, multiprocessors: 1, bytes_per_second: 5e9, ..typical };
        watching(Emulator::NAME, hardware, "")
    };
    let planned = |cache_bytes| {
        let (device, driver) = with_cache(cache_bytes);
        let gpu = Gpu::new(device, Format::Fp32, false).unwrap();
        let plan = plan(&net, &gpu, goal(), Budget::UNLIMITED).unwrap();
        let loads = driver.take_log().iter().filter(|&&call| call == "load").count();
        let schedule = plan.steps().next().unwrap().schedule.clone();
        (plan, schedule, loads)
    };
    let ((_, roomy, _), (whole, tiny, whole_loads)) = (planned(64 << 20), planned(16 << 10));
    assert!(!roomy.contains("chunks") && !tiny.contains("chunks"), "{roomy}, {tiny}");
    let (chunked, schedule, loads) = planned(1 << 20);
    assert!(schedule.contains("chunks"), "{schedule}");
    assert_eq!(loads, whole_loads);
    assert_matches(&net, &run(&net, &chunked).unwrap(), 2e-5);
    let arena = |plan: &Plan| plan.segments.parts().next().unwrap().executable.arena_bytes();
    assert!(2 * arena(&chunked) < arena(&whole));

    // A stored choice is followed either way.
    for (stored, cache_bytes) in [(&chunked, 64 << 20), (&whole, 1 << 20)] {
        let earlier = stored.decisions();
        let gpu = Gpu::new(with_cache(cache_bytes).0, Format::Fp32, false).unwrap();
        let followed = plan(&net, &gpu, Goal { earlier: &earlier, ..goal() }, Budget::UNLIMITED);
        assert_eq!(followed.unwrap().decisions(), earlier);
    }
}

#[test]
fn a_stored_block_shape_is_followed_whatever_the_costs_say_of_it() {
    let (net, device) = (layers(1, 32, 8), emulated("sm_86").0);
    let gpu = || Gpu::new(Arc::clone(&device), Format::Fp32, false).unwrap();
    let stored = [
        ("direct", "blocks of 128x128, the depth in 2 parts"),
        ("direct", "blocks of 16x128"),
        ("winograd-f4-unfused", "blocks of 128x128"),
    ];
    for (algorithm, schedule) in stored {
        let mut earlier =
            plan(&net, &gpu(), Goal::default(), Budget::UNLIMITED).unwrap().decisions();
        (earlier[0][0].algorithm, earlier[0][0].schedule) =
            (algorithm.parse().unwrap(), schedule.parse().unwrap());
        let goal = Goal { earlier: &earlier, ..Goal::default() };
        let followed = plan(&net, &gpu(), goal, Budget::UNLIMITED).unwrap();
        assert_eq!(followed.decisions(), earlier);
        assert_matches(&net, &run(&net, &followed).unwrap(), 2e-5);
    }
}

//! Memory, traffic, tuning, and the check on first use.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use fewmul_compiler::{DeviceError, Failure, Goal};
use fewmul_gpu::{
    Device, Driver, Emulator, Format, Gpu, Hardware, Outcome, Target,
    driver::{Address, Handle, Launch},
    toolchain::{Host, Image},
};
use fewmul_ir::{Budget, Fault, ops::Activation};

use crate::harness::*;

/// The emulator, passing for a real device, with a log of the calls.
struct Watched {
    emulator: Emulator,
    log: Mutex<Vec<&'static str>>,
    /// After each launch of this family, its result is off by a little.
    faulty: &'static str,
    /// By its clock, a launch of this family takes a second, and any other no time.
    slowest: &'static str,
}

impl Watched {
    fn note(&self, call: &'static str) -> &Emulator {
        self.log.lock().unwrap().push(call);
        &self.emulator
    }

    fn take_log(&self) -> Vec<&'static str> {
        std::mem::take(&mut self.log.lock().unwrap())
    }
}

impl Driver for Watched {
    fn free_bytes(&self) -> Outcome<usize> {
        self.emulator.free_bytes()
    }

    fn allocate(&self, bytes: usize) -> Outcome<Address> {
        self.note("allocate").allocate(bytes)
    }

    fn free(&self, address: Address) -> Outcome<()> {
        self.note("free").free(address)
    }

    fn upload(&self, to: Address, bytes: &[u8]) -> Outcome<()> {
        self.note("upload").upload(to, bytes)
    }

    fn download(&self, from: Address, bytes: &mut [u8]) -> Outcome<()> {
        self.note("download").download(from, bytes)
    }

    fn load(&self, image: &Arc<Image>, shared_bytes: usize) -> Outcome<Handle> {
        self.note("load").load(image, shared_bytes)
    }

    fn unload(&self, handle: Handle) -> Outcome<()> {
        self.note("unload").unload(handle)
    }

    fn launch(&self, launch: &Launch) -> Outcome<()> {
        self.note(launch.family).launch(launch)?;
        match launch.arguments.last().filter(|_| launch.family == self.faulty) {
            Some(result) => self.emulator.upload(result.address, &[0; 16]),
            None => Ok(()),
        }
    }

    fn time(&self, work: &mut dyn FnMut() -> Outcome<()>) -> Outcome<Duration> {
        let before = self.log.lock().unwrap().len();
        work()?;
        let slow =
            self.log.lock().unwrap()[before..].iter().filter(|&&call| call == self.slowest).count();
        Ok(Duration::from_secs(slow as u64) + Duration::from_micros(1))
    }
}

fn watched(
    name: &'static str,
    memory_bytes: usize,
    faulty: &'static str,
) -> (Arc<Device>, Arc<Watched>) {
    let hardware = Hardware { memory_bytes, ..Hardware::typical(Target::named("sm_90").unwrap()) };
    let driver = Arc::new(Watched {
        emulator: Emulator::new(&hardware),
        log: Mutex::default(),
        faulty,
        slowest: "winograd_lanes",
    });
    (Device::new(name, hardware, driver.clone(), Box::new(Host::find().unwrap()), cache()), driver)
}

const PLENTY: usize = 1 << 30;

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
fn a_warm_run_is_launches_between_one_copy_each_way_and_all_is_given_back() {
    let ((device, driver), net) = (watched(Emulator::NAME, PLENTY, ""), layers(3, 16, 8));
    let gpu = Gpu::new(device, Format::Fp16, false).unwrap();
    let first = plan(&net, &gpu, preferring("winograd-f2-fused"), Budget::UNLIMITED).unwrap();
    run(&net, &first).unwrap();
    driver.take_log();
    assert_matches(&net, &run(&net, &first).unwrap(), 5e-3);
    let launches = ["winograd_fused", "winograd_energy", "winograd_mend"].repeat(3);
    assert_eq!(
        driver.take_log(),
        [&["upload", "elementwise"], &launches[..], &["download"]].concat()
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

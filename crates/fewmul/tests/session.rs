//! The public API, on the example denoiser.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
};

use fewmul::{
    Algorithm, DType, Device, Error, FormatError, ImportError, Options, Session, Tensor,
    relative_error,
};

const DENOISER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples/denoise/denoiser.onnx");

thread_local! {
    static ALLOCATED: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

#[allow(unsafe_code)]
// SAFETY: every block comes from the system's allocator and goes back to it, with the same layout.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATED.set(ALLOCATED.get() + layout.size());
        // SAFETY: `GlobalAlloc` obliges our caller to give a layout whose size is not 0.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: `GlobalAlloc` obliges our caller to give a block from `alloc`, with its layout.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn picture(height: usize, width: usize) -> Tensor {
    Tensor::sample(DType::F32, &[1, 3, height, width], 1).unwrap()
}

fn denoise(options: Options, input: &Tensor) -> Tensor {
    Session::open(DENOISER, &options).unwrap().run(&[("image", input.view())]).unwrap().remove(0)
}

#[test]
fn a_session_can_be_shared_between_threads() {
    let session = Session::open(DENOISER, &Options::default().threads(2)).unwrap();
    let input = picture(40, 50);
    let run = || session.run(&[("image", input.view())]).unwrap();
    let alone = run();
    std::thread::scope(|scope| {
        for thread in [(); 4].map(|()| scope.spawn(run)) {
            assert_eq!(thread.join().unwrap(), alone);
        }
    });
}

#[test]
fn every_algorithm_agrees_with_the_reference() {
    let input = picture(21, 34);
    let expected = denoise(Options::default().device(Device::Reference), &input);
    let (own, others) = Algorithm::NAMES.split_at(6);
    for name in own {
        let found = denoise(Options::default().algorithm(name.parse().unwrap()), &input);
        assert!(relative_error(found.view(), expected.view()) < 1e-4, "{name}");
    }
    for name in others {
        let options = Options::default().algorithm(name.parse().unwrap());
        let error = Session::open(DENOISER, &options).unwrap_err();
        assert_eq!(error.to_string(), format!("{name} runs only on a GPU"));
    }
}

#[test]
fn check_and_profile_see_the_steps_that_explain_lists() {
    let session = Session::open(DENOISER, &Options::default()).unwrap();
    let input = picture(17, 19);
    let (feed, mut checked, mut timed) = ([("image", input.view())], Vec::new(), Vec::new());
    let check = |step: &fewmul::StepReport, error| {
        assert!(error > 0.0 && error < 2e-5 || !step.operators[0].starts_with("Conv"));
        checked.push(step.clone());
    };
    session.check(&feed, check).unwrap();
    session.profile(&feed, |step, _| timed.push(step.clone())).unwrap();
    assert_eq!(checked, session.explain().steps);
    assert_eq!(timed, checked);
}

#[test]
fn a_warm_run_allocates_little_but_its_output() {
    let session = Session::open(DENOISER, &Options::default().threads(1)).unwrap();
    let input = picture(64, 64);
    session.run(&[("image", input.view())]).unwrap();
    let before = ALLOCATED.get();
    session.run(&[("image", input.view())]).unwrap();
    let beyond_output = ALLOCATED.get() - before - 3 * 64 * 64 * size_of::<f32>();
    assert!(beyond_output < 2048, "{beyond_output} bytes");
}

#[test]
fn a_compiled_file_gives_the_same_answers() {
    let folder = tempfile::tempdir().unwrap();
    let (path, options) = (folder.path().join("denoiser.fewmul"), Options::default().threads(1));
    let (session, input) = (Session::open(DENOISER, &options).unwrap(), picture(20, 24));
    let expected = session.run(&[("image", input.view())]).unwrap();
    session.save(&path).unwrap();
    let bytes = std::fs::read(&path).unwrap();

    let loaded = Session::open(&path, &options).unwrap();
    assert_eq!(loaded.run(&[("image", input.view())]).unwrap(), expected);
    assert!(loaded.explain().saved_choices.unwrap().followed);
    assert!(matches!(loaded.save(&path), Err(Error::Write { .. })));
    assert!(matches!(
        Session::from_bytes(&bytes[..100], &options),
        Err(Error::Compiled { cause: FormatError::Truncated, .. })
    ));
}

#[test]
fn each_mistake_has_its_own_error() {
    let options = Options::default();
    assert!(matches!(Session::open("no-such.onnx", &options), Err(Error::Read { .. })));
    let text = Session::from_bytes(*b"hello, world", &options);
    assert!(matches!(text, Err(Error::Model { cause: ImportError::NotOnnx(_), .. })));
    assert!(matches!(
        Session::open(DENOISER, &options.clone().threads(1 << 20)),
        Err(Error::Option(_))
    ));

    let session = Session::open(DENOISER, &options).unwrap();
    let (good, grey) = (picture(8, 8), Tensor::sample(DType::F32, &[1, 1, 8, 8], 0).unwrap());
    let message = |feed: &[_]| session.run(feed).unwrap_err().to_string();
    assert_eq!(message(&[]), "input 'image' is missing");
    assert_eq!(
        message(&[("x", good.view())]),
        "input 'x' is not in the model, whose inputs are 'image'"
    );
    assert_eq!(
        message(&[("image", grey.view())]),
        "input 'image' must be float32[batch, 3, height, width], but is float32[1, 1, 8, 8]"
    );
}

#[test]
fn the_plans_that_were_used_longest_ago_are_dropped() {
    let options = Options::default().threads(1);
    let session = Session::open(DENOISER, &options).unwrap();
    let prepare = |session: &Session, width| session.prepare(&[("image", &[1, 3, 8, width])]);
    // There is room for 32, and the first is used again before the last comes.
    (8..40).chain([8, 40]).try_for_each(|width| prepare(&session, width)).unwrap();
    let loaded = Session::from_bytes(session.to_bytes().unwrap(), &options).unwrap();
    let is_saved = |width| {
        prepare(&loaded, width).unwrap();
        loaded.explain().saved_choices.unwrap().followed
    };
    assert_eq!([8, 9, 10, 40].map(is_saved), [true, false, true, true]);
}

#[test]
fn an_output_is_written_to_the_callers_buffer() {
    use fewmul::{RunOptions, TensorViewMut, Value};

    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples/denoise/denoiser.onnx");
    let shape = [1, 3, 16, 24];
    for device in [Device::Cpu, Device::Reference] {
        let session = Session::open(path, &Options::default().device(device)).unwrap();
        let image = session.sample_inputs(&[("image", &shape)]).unwrap().remove(0);
        let expected = session.run(&[("image", image.view())]).unwrap();
        let mut pixels = vec![f32::NAN; 3 * 16 * 24];
        let mut run = |name, shape: &[usize]| {
            let options =
                RunOptions::default().output(name, TensorViewMut::new(shape, &mut pixels)?);
            session.run_with(&[("image", image.view().into())], options)
        };
        assert!(matches!(run("clean", &[1, 3, 24, 16]), Err(Error::Output { .. })));
        assert!(matches!(run("other", &shape), Err(Error::Output { .. })));
        assert!(matches!(run("clean", &shape).unwrap()[..], [Value::Absent]));
        assert_eq!(pixels, expected[0].values::<f32>().unwrap());
    }
}

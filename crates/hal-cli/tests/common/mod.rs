//! Running the real binary, and the tests that every device must pass.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use tempfile::TempDir;

/// Files that the tests name, compiled in so that a test binary can be copied to another machine.
const FILES: [(&str, &[u8]); 8] = [
    ("calls.vmfb", include_bytes!("../fixtures/calls.vmfb")),
    ("checks.vmfb", include_bytes!("../fixtures/checks.vmfb")),
    ("collectives.vmfb", include_bytes!("../fixtures/collectives.vmfb")),
    ("weighted.vmfb", include_bytes!("../fixtures/weighted.vmfb")),
    ("models/digits/digits.vmfb", include_bytes!("../../../../models/digits/digits.vmfb")),
    ("models/digits/images.npy", include_bytes!("../../../../models/digits/images.npy")),
    ("models/digits/confidence.npy", include_bytes!("../../../../models/digits/confidence.npy")),
    ("models/digits/run.flags", include_bytes!("../../../../models/digits/run.flags")),
];

/// A scratch directory with the fixtures in it, where commands run.
pub(crate) struct Sandbox {
    dir: TempDir,
    device: String,
}

/// What a command did.
#[derive(Debug)]
pub(crate) struct Ran {
    pub(crate) status: Option<i32>,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

impl Sandbox {
    pub(crate) fn new(device: &str) -> Self {
        let sandbox = Self { dir: TempDir::new().unwrap(), device: device.to_owned() };
        fs::create_dir_all(sandbox.path("models/digits")).unwrap();
        FILES.iter().for_each(|(name, contents)| sandbox.write(name, contents));
        sandbox
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub(crate) fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.path(name), contents).unwrap();
    }

    pub(crate) fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    /// Runs `hal` with `line`, in which an argument starts at each ` --`. `DEVICE` is replaced.
    pub(crate) fn hal(&self, line: &str) -> Ran {
        let line = line.replace("DEVICE", &self.device);
        let mut parts = line.split(" --");
        let words = parts.next().unwrap().split(' ');
        self.run(Command::new(binary()).args(words).args(parts.map(|flag| format!("--{flag}"))))
    }

    pub(crate) fn run(&self, command: &mut Command) -> Ran {
        let output = command.current_dir(&self.dir).output().unwrap();
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
        Ran { status: output.status.code(), stdout, stderr }
    }
}

pub(crate) fn binary() -> PathBuf {
    match env::var_os("HAL_TEST_EXAMPLES") {
        Some(dir) => std::path::absolute(Path::new(&dir).join("hal")).unwrap(),
        None => env!("CARGO_BIN_EXE_hal").into(),
    }
}

impl Ran {
    /// Asserts that the command succeeded and printed `text`.
    #[track_caller]
    pub(crate) fn prints(self, text: &str) -> Self {
        assert!(self.status == Some(0) && self.stdout.contains(text), "no {text:?} in {self:#?}");
        self
    }

    /// Asserts that the command failed, without crashing, and named `cause`.
    #[track_caller]
    pub(crate) fn refuses(self, cause: &str) -> Self {
        let is_refusal = matches!(self.status, Some(1 | 2)) && self.stderr.contains(cause);
        assert!(is_refusal, "no {cause:?} in {self:#?}");
        self
    }
}

pub(crate) fn floats(values: &[f32]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_le_bytes()).collect()
}

pub(crate) fn safetensors(key: &str, values: &[f32]) -> Vec<u8> {
    let (count, size) = (values.len(), size_of_val(values));
    let tensor = serde_json::json!({ "dtype": "F32", "shape": [count], "data_offsets": [0, size] });
    let index = serde_json::json!({ key: tensor }).to_string();
    [&(index.len() as u64).to_le_bytes(), index.as_bytes(), &floats(values)].concat()
}

pub(crate) fn digits_match_scikit_learn(sandbox: &Sandbox) {
    let line = "run --flagfile=models/digits/run.flags --device=DEVICE \
                 --expected_output=10xi32=0 1 2 3 4 5 6 7 8 9 \
                 --expected_output=@models/digits/confidence.npy";
    sandbox.hal(line).prints("[SUCCESS]");
    sandbox.hal(&format!("{line} --early-launch=false")).prints("[SUCCESS]");
}

pub(crate) fn dynamic_shapes_give_results_of_any_size(sandbox: &Sandbox) {
    let square = "run --module=calls.vmfb --function=square --device=DEVICE";
    sandbox.hal(&format!("{square} --input=3xi32=2 -3 4")).prints("\n3xi32=4 9 16\n");
    sandbox.hal(&format!("{square} --input=0xi32")).prints("\n0xi32=\n");
}

pub(crate) fn weights_come_from_a_parameter_file(sandbox: &Sandbox) {
    sandbox.write("w.safetensors", safetensors("weights", &[1.0, -2.0, 0.5, 8.0]));
    let weigh = "run --module=weighted.vmfb --device=DEVICE --input=4xf32=3";
    sandbox.hal(&format!("{weigh} --parameters=model=w.safetensors")).prints("4xf32=3 -6 1.5 24\n");
    sandbox
        .hal(&format!("{weigh} --parameters=w.safetensors"))
        .refuses(r#""weights" of scope "model""#);
}

pub(crate) fn a_false_check_fails_and_all_are_counted(sandbox: &Sandbox) {
    let ran = sandbox.hal("check checks.vmfb --device=DEVICE").refuses("1 test failed");
    assert!(
        ran.stdout.contains("ok      two_true_checks (2 checks)\nFAILED  one_false_check"),
        "{ran:#?}"
    );
    assert!(ran.stdout.ends_with("1 test passed, 1 failed; 3 checks ran\n"), "{ran:#?}");
}

pub(crate) fn bench_counts_and_traces_every_callers_calls(sandbox: &Sandbox) {
    let ran = sandbox
        .hal(
            "bench --flagfile=models/digits/run.flags --device=DEVICE --concurrency=3 \
              --iterations=5 --json --profile --trace=trace.json",
        )
        .prints("latency_us");
    let report: serde_json::Value = serde_json::from_str(&ran.stdout).unwrap();
    assert_eq!(report["calls"], 15);
    let latencies =
        ["min", "p50", "p90", "p99", "max"].map(|key| report["latency_us"][key].as_f64().unwrap());
    assert!(latencies[0] > 0.0 && latencies.is_sorted(), "{latencies:?}");

    // Each caller also makes three calls to warm up.
    let kernel = "classify_dispatch_0";
    let row = ran.stderr.lines().find(|line| line.contains(kernel)).unwrap();
    assert!(row.split_whitespace().any(|cell| cell == "24"), "{row}");
    let trace: serde_json::Value = serde_json::from_slice(&sandbox.read("trace.json")).unwrap();
    assert_eq!(trace.to_string().matches(kernel).count(), 24);
    assert!(!ran.stderr.contains("  copy\n"), "loading is left out: {}", ran.stderr);
}

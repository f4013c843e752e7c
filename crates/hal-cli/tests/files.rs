//! The `hal` binary loses nothing: not to a failure, a signal, a closed pipe or a large array.
#![cfg(target_os = "linux")]

#[allow(dead_code)]
mod common;

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{io, thread};

use common::{Ran, Sandbox, binary, floats};

const ADD: &str = "run --module=calls.vmfb --function=add --device=cpu --input=2x3xf32=1";
const SQUARE: &str = "run --module=calls.vmfb --function=square --device=cpu?threads=1";

fn sandbox() -> Sandbox {
    Sandbox::new("cpu")
}

/// Runs `hal` with `line` from a shell, after `setup`.
fn after(sandbox: &Sandbox, setup: &str, line: &str) -> Ran {
    let script = format!("{setup}; set -f; exec \"$0\" {line}");
    sandbox.run(Command::new("bash").args(["-c", &script]).arg(binary()))
}

#[track_caller]
fn assert_no_drafts(sandbox: &Sandbox) {
    let names = fs::read_dir(sandbox.path("")).unwrap().map(|entry| entry.unwrap().file_name());
    let drafts: Vec<_> = names.filter(|name| name.to_string_lossy().starts_with('.')).collect();
    assert!(drafts.is_empty(), "{drafts:?}");
}

#[test]
fn a_write_that_fails_leaves_every_file_as_it_was() {
    let sandbox = sandbox();
    sandbox.write("old.npy", "earlier");
    for output in ["@old.npy", "+old.npy", "@new.npy"] {
        let line = format!("{ADD} --input=2x3xf32 --output={output} --output=@no/out.npy");
        sandbox.hal(&line).refuses("cannot write no/out.npy");
        // The limit leaves room for the kernels, which are loaded from a file in memory.
        let line = format!("{SQUARE} --input=1000000xi32=3 --output={output}");
        after(&sandbox, "trap '' XFSZ; ulimit -f 1000", &line).refuses("File too large");
        assert_eq!(sandbox.read("old.npy"), b"earlier");
        assert!(!sandbox.path("new.npy").exists());
    }
    assert_no_drafts(&sandbox);
}

#[test]
fn a_replaced_file_keeps_its_permissions_and_the_links_to_it() {
    let sandbox = sandbox();
    sandbox.write("old.bin", "earlier");
    fs::set_permissions(sandbox.path("old.bin"), Permissions::from_mode(0o640)).unwrap();
    symlink("old.bin", sandbox.path("link")).unwrap();
    symlink("new.bin", sandbox.path("dangling")).unwrap();
    sandbox.hal(&format!("{ADD} --input=2x3xf32=2 --output=@link --output=@dangling")).prints("");
    assert_eq!(sandbox.read("old.bin"), floats(&[3.0; 6]));
    assert_eq!(sandbox.read("new.bin"), floats(&[1.0; 6]));
    assert_eq!(fs::metadata(sandbox.path("old.bin")).unwrap().permissions().mode() & 0o777, 0o640);
}

#[test]
fn two_names_of_a_file_add_up_and_any_case_of_npy_counts() {
    let sandbox = sandbox();
    sandbox.hal(&format!("{ADD} --input=2x3xf32=2 --output=@O.NPY --output=+./O.NPY")).prints("");
    let add = ADD.replace("--input=2x3xf32=1", "--input=*O.NPY");
    sandbox.hal(&add).prints("2x3xf32=[4 4 4][4 4 4]\n");
    after(&sandbox, "exec < <(cat O.NPY)", &format!("{ADD} --input=@/dev/stdin"))
        .prints("2x3xf32=[4 4 4][4 4 4]\n");
}

#[test]
fn files_are_written_though_nobody_reads_standard_output() {
    let sandbox = sandbox();
    let (reader, writer) = io::pipe().unwrap();
    drop(reader);
    let line = format!("{ADD} --input=2x3xf32 --output=- --output=@out.bin");
    sandbox.run(Command::new(binary()).args(line.split(' ')).stdout(writer));
    assert_eq!(sandbox.read("out.bin"), floats(&[1.0; 6]));
}

#[test]
fn only_a_run_that_succeeds_replaces_a_trace() {
    let sandbox = sandbox();
    sandbox.write("t.json", "earlier");
    sandbox.hal(&format!("{ADD} --trace=t.json")).refuses("t.json still holds the earlier trace");
    assert_eq!(sandbox.read("t.json"), b"earlier");
    sandbox.hal(&format!("{ADD} --input=2x3xf32 --trace=t.json")).prints("EXEC");
    assert!(sandbox.read("t.json").ends_with(b"]\n"));
    assert_no_drafts(&sandbox);
}

#[test]
fn a_signal_leaves_a_whole_trace_and_prints_the_profile() {
    for signal in [2, 15] {
        let sandbox = sandbox();
        let line = "bench --flagfile=models/digits/run.flags --device=cpu --duration=60 \
                    --profile --trace=t.json";
        let mut command = Command::new(binary());
        command.args(line.split_whitespace()).current_dir(sandbox.path("")).stderr(Stdio::piped());
        let child = command.spawn().unwrap();
        let has_run =
            || fs::read_to_string(sandbox.path("t.json")).is_ok_and(|it| it.contains("classify"));
        let start = Instant::now();
        while !has_run() && start.elapsed() < Duration::from_secs(30) {
            thread::sleep(Duration::from_millis(10));
        }
        let kill = format!("kill -{signal} {}", child.id());
        Command::new("bash").args(["-c", &kill]).status().unwrap();

        let output = child.wait_with_output().unwrap();
        assert_eq!(output.status.signal(), Some(signal));
        assert!(String::from_utf8_lossy(&output.stderr).contains("classify_dispatch_0"));
        let trace: serde_json::Value = serde_json::from_slice(&sandbox.read("t.json")).unwrap();
        assert!(trace.to_string().contains("classify_dispatch_0"));
    }
}

#[test]
fn a_large_array_costs_about_its_size_or_is_refused() {
    let sandbox = sandbox();
    let elements = 25_000_000;
    // In KiB. The program itself needs less than an array's worth.
    let room_for = |arrays: usize| format!("ulimit -d {}", (2 * arrays + 1) * 2 * elements / 1024);
    let make = format!("{SQUARE} --input={elements}xi32=3 --output=@large.npy");
    after(&sandbox, &room_for(2), &make).prints("EXEC");
    assert_eq!(sandbox.read("large.npy")[128..], 9i32.to_le_bytes().repeat(elements));

    let square = format!("{SQUARE} --input=@large.npy");
    after(&sandbox, &room_for(2), &square).prints("=81 81 81");
    after(&sandbox, &room_for(1), &square).refuses("cannot spare 1");
    after(&sandbox, &room_for(0), &square).refuses("no memory for 25000000xi32");
}

#[test]
fn printing_goes_on_across_pieces() {
    let line =
        format!("{SQUARE} --input=300000xi32=2 --output=- --output_max_element_count=299999");
    let expected = format!("300000xi32={}...\n", vec!["4"; 299_999].join(" "));
    assert!(sandbox().hal(&line).stdout.ends_with(&expected));
}

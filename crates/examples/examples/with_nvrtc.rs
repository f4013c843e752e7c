//! A kernel compiled at run time by cudarc's NVRTC, with a constant that only the host knows.

use cudarc::nvrtc::{CompileOptions, compile_ptx_with_opts};
use hal_core::InOut;

const SOURCE: &str = r#"
__constant__ float offset;
extern "C" __global__ void scale(float* x) { x[threadIdx.x] = FACTOR * x[threadIdx.x] + offset; }
"#;

fn main() -> anyhow::Result<()> {
    let device = cuda_hal::open(&std::env::args().nth(1).unwrap_or("cuda".into()))?;
    let [major, minor] = ["compute_capability_major", "compute_capability_minor"]
        .map(|key| device.info().properties[key]);

    let options = vec![format!("--gpu-architecture=compute_{major}{minor}"), "-DFACTOR=3".into()];
    let ptx = compile_ptx_with_opts(SOURCE, CompileOptions { options, ..Default::default() })?;
    let executable = device.load(ptx.to_src().as_bytes())?;

    executable.global("offset")?.upload(&[0.5f32])?;
    let scale = executable.kernel("scale")?.with_workgroup_size(4)?;
    // SAFETY: each of the four threads updates one float of `x`.
    let scale = unsafe { scale.declare::<(InOut<f32>,)>(|(x,)| x.require([4]).map(|()| [1; 3])) }?;
    let x = device.array(&[1.0, 2.0, 3.0, 4.0])?;
    device.queue(0).launch(&scale, (&x,)).send()?;
    assert_eq!(x.download()?, [3.5, 6.5, 9.5, 12.5]);
    println!("compiled a kernel for sm_{major}{minor}, and ran it");
    Ok(())
}

//! The conformance suite for [`hal_core`] backends: the tests that define what a device does.
//!
//! A backend runs it from a test target with `harness = false`:
//!
//! ```
//! fn main() -> std::process::ExitCode {
//!     hal_cts::Suite::new(cpu_hal::driver(), "cpu")
//!         // .with_kernels(|device| device.load(include_bytes!("kernels.bin")))
//!         .main()
//! }
//! ```
//!
//! A test that needs a kernel or a channel that the backend did not supply is reported as ignored,
//! with the reason. Tests that record commands run four times: with buffers named directly or bound
//! to slots, in a one-shot or a reusable command buffer.
//!
//! # Kernels
//!
//! Unless its executable declares a workgroup size, a kernel is given 64 × 1 × 1. Arithmetic wraps.
//!
//! | kernel | what each workgroup `(x, y, z)` of a grid `(X, Y, Z)` does |
//! |---|---|
//! | `mix(const u32 *a, u32 *b, u32 n, u32 k)` | `b[i] = b[i] * k + a[i]` for `i` in `64x..min(64x + 64, n)` |
//! | `mix_packed(struct { const u32 *a; u32 *b; u32 n, k; })` | the same, with one argument |
//! | `ids(u32 *out)` | `out[x + X * (y + Y * z)] += 1 + x + 1000 * y + 1000000 * z` |
//! | `delay(const u32 *a, u32 *b, u32 micros)` | waits `micros` µs, then `b[0] = a[0]` |
//! | `widen(u8 a, u64 *out, u16 b, u64 c, struct { u32 d, e, f; }, f64 g)` | `out[0..7] = a, b, c, d, e, f, bits(g)` |
//! | `reverse(u32 *data, u32 n)` | reverses `data[0..n]` through `4n` bytes of dynamic shared memory |
//! | `meet(u32 *data, u32 *arrived)` | reads `data[(x + 1) % X]`, adds 1 to `*arrived`, waits until that is `X`, and stores what it read in `data[x]` |
//! | `bump(u32 by)` | adds `by` to the executable's global `u32 counter` |
//!
//! # Environment
//!
//! | variable | default | meaning |
//! |---|---|---|
//! | `HAL_CTS_PROGRAMS` | 150 | how many random programs are checked against the model |
//! | `HAL_CTS_SEED` | 0 | the seed of the first; each next one adds 1 |
//! | `HAL_CTS_THREADS` | 3 | how many threads run them, on one device |
//! | `HAL_CTS_SUBMISSIONS` | 40,000 | how many submissions the soak test makes |

pub mod collectives;

mod context;
mod differential;
mod heap;
mod recording;
mod suite;
mod tests;

pub use differential::check_program;
pub use heap::CountingAllocator;
pub use suite::Suite;

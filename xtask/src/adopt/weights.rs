//! The program of a fresh project that loads weights, with no VM.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let index = br#"{"w":{"dtype":"U8","shape":[3],"data_offsets":[0,3]}}"#;
    let file = [&(index.len() as u64).to_le_bytes(), &index[..], &[7, 8, 9]].concat();
    let buffers = hal_weights::Weights::from_bytes(file)?.load(&cpu_hal::open("cpu")?)?;
    assert_eq!(buffers["w"].download::<u8>()?, [7, 8, 9]);
    println!("ran, and loaded {} tensor", buffers.len());
    Ok(())
}

//! Devices with limits that no machine at hand has: a real one that states them.

use super::{driver::*, *};
use crate::*;

const LARGEST: usize = 100_000;

struct Limited(Arc<dyn Driver>, DeviceProperties);

impl Driver for Limited {
    fn properties(&self) -> &DeviceProperties {
        &self.1
    }

    fn allocate(&self, bytes: usize) -> Result<Box<Object>> {
        assert!(bytes <= LARGEST);
        self.0.allocate(bytes)
    }

    fn compile(&self, source: &str) -> Result<Arc<Object>> {
        // Any use of the type is then an error.
        self.0.compile(&format!("#define double @\n{source}"))
    }

    fn stream(&self) -> Result<Arc<dyn Stream>> {
        self.0.stream()
    }
}

#[test]
fn only_what_the_device_lacks_is_refused() -> Result<()> {
    if opencl::count() == 0 {
        assert!(std::env::var_os("BLOBMATH_NO_SKIPS").is_none(), "there is no OpenCL device");
        println!("skipped: there is no OpenCL device");
        return Ok(());
    }
    let connect = |ordinal| -> Result<Arc<dyn Driver>> {
        let driver = opencl::connect(ordinal)?;
        let properties = DeviceProperties {
            has_f64: false,
            largest_allocation: LARGEST,
            ..driver.properties().clone()
        };
        Ok(Arc::new(Limited(driver, properties)))
    };
    let device =
        crate::context::register("narrow", move |setup| Gpu::open("narrow", setup, connect))?;
    let (mut narrow, mut wide) = (Blob::full([2], 3f32)?, Blob::full([2], 3f64)?);
    Context::new(device)?.pin()?;
    scale(2, &mut narrow)?;
    for refused in
        [scale(2, &mut wide), update(&mut narrow, |x| x.cast(DType::F64).cast(DType::F32))]
    {
        let error = refused.unwrap_err();
        assert!(
            error.kind() == ErrorKind::Unsupported
                && error.to_string().contains("has no f64: use f32")
        );
    }
    assert_eq!(
        (narrow.as_slice::<f32>()?, wide.as_slice::<f64>()?),
        (&[6.0; 2][..], &[3.0; 2][..])
    );
    Blob::zeros([LARGEST], DType::U8)?;
    let error = Blob::zeros([LARGEST + 1], DType::U8).unwrap_err();
    assert!(error.kind() == ErrorKind::OutOfMemory && error.to_string().contains("largest buffer"));
    Ok(())
}

//! Tests of device limits that the available hardware lacks. They wrap a real OpenCL device so that it reports those
//! limits.

use super::{driver::*, *};
use crate::*;

const LARGEST: usize = 100_000;

struct Limited(Arc<dyn Driver>, DeviceProperties);

impl Driver for Limited {
    fn properties(&self) -> &DeviceProperties {
        &self.1
    }

    fn allocate(&self, bytes: usize) -> Result<Box<Object>> {
        assert!(bytes <= self.1.largest_allocation);
        self.0.allocate(bytes)
    }

    fn compile(&self, source: &str) -> Result<Arc<Object>> {
        // Make any use of `double` a compile error.
        self.0.compile(&format!("#define double @\n{source}"))
    }

    fn stream(&self) -> Result<Arc<dyn Stream>> {
        self.0.stream()
    }
}

fn skips() -> bool {
    if opencl::count() == 0 {
        assert!(std::env::var_os("BLOBMATH_NO_SKIPS").is_none(), "there is no OpenCL device");
        println!("skipped: there is no OpenCL device");
    }
    opencl::count() == 0
}

/// Registers the OpenCL device under `name`, without `f64` and with buffers of at most `BYTES`.
fn limited_device<const BYTES: usize, const HAS_BLAS: bool>(name: &'static str) -> Result<Device> {
    let connect = |ordinal| -> Result<Arc<dyn Driver>> {
        let driver = opencl::connect(ordinal)?;
        let properties = DeviceProperties {
            has_f64: false,
            has_blas: HAS_BLAS,
            largest_allocation: BYTES,
            ..driver.properties().clone()
        };
        Ok(Arc::new(Limited(driver, properties)))
    };
    crate::context::register(name, move |setup| Gpu::open(name, setup, connect))
}

/// The device's buffers are small, so each call is cut into several pieces. It claims to have a BLAS but declines every
/// product, so our tiled kernel multiplies the pieces.
#[test]
fn large_calls_go_via_gemm_in_pieces() -> Result<()> {
    if skips() {
        return Ok(());
    }
    let device = limited_device::<300_000, true>("small")?;
    let noise = |shape: &[usize]| Blob::gaussian(shape, 0, 0.3);
    let (image, weights) = (noise(&[2, 48, 12, 11])?, noise(&[50, 48, 3, 3])?);
    let (x, packed) = (noise(&[75, 200])?, Quantized::new(noise(&[230, 200])?, Encoding::BF16)?);
    let (q, k, mut v) =
        (noise(&[1, 4, 90, 100])?, noise(&[1, 2, 130, 100])?, noise(&[1, 2, 130, 100])?);
    // One plane has a NaN in a masked value, so the tiled kernel recomputes it.
    v.as_mut_slice::<f32>()?[5 * 100] = f32::NAN;
    let is_seen = range(0, 130, 1, 1).ne(5).eval()?;
    let all = || {
        let features = image.conv(&weights, Slide::new().padding(1));
        let attended = q.attention(&k, &v, Attend::new().causal().mask(&is_seen));
        let loss = features.clone().sin().sum(..) + attended.clone().sin().sum(..);
        let gradients = [&image, &weights, &q, &k, &v].map(|it| loss.grad(it));
        let results = [features, attended, packed.linear(&x)].into_iter().chain(gradients);
        eval_all(Vec::from_iter(results))?
            .iter()
            .map(|it| it.to_vec::<f32>())
            .collect::<Result<Vec<_>>>()
    };
    let (got, expected) = (Context::new(device)?.run(all)?, Context::new(Device::cpu())?.run(all)?);
    for (index, (got, expected)) in got.iter().zip(expected).enumerate() {
        assert!(got.iter().zip(expected).all(|(x, y)| (x - y).abs() < 2e-4), "result {index}");
    }
    Ok(())
}

#[test]
fn only_what_the_device_lacks_is_refused() -> Result<()> {
    if skips() {
        return Ok(());
    }
    let device = limited_device::<LARGEST, false>("narrow")?;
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

//! From a view of labels to the targets of a loss.

use super::View;
use crate::{
    base::{Loss, Result},
    context::Session,
    kernels::Targets,
};

impl View<'_> {
    /// Checks these labels, which have the [`Loss::label_shape`], against so many classes.
    pub(crate) fn targets(
        &self,
        session: &Session,
        options: Loss,
        classes: usize,
    ) -> Result<Targets<'_>> {
        self.check_indices(session, "labels", options.bounds, classes, options.ignored)?;
        Ok(Targets { labels: self.input(session)?, classes, options })
    }
}

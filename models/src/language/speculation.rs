//! Guesses the next tokens from an earlier place where the text went the same way.
//!
//! One step checks all guesses at once. Reading the weights is most of a small step's time, so a right guess comes almost free.

/// A shorter match is followed by the same token too seldom to pay.
const LEAST_MATCH: usize = 3;

/// What followed the longest earlier match of the text's end. A longer match is surer, so it gives as many tokens as match, up to `most`.
pub fn guess(tokens: &[u32], most: usize) -> Vec<u32> {
    let (mut longest, mut follower, enough) = (0, 0, most.max(LEAST_MATCH));
    for end in (1..tokens.len()).rev() {
        let pairs = tokens[..end].iter().rev().zip(tokens.iter().rev());
        let len = pairs.take(enough).take_while(|(earlier, last)| earlier == last).count();
        if len > longest {
            (longest, follower) = (len, end);
        }
        if longest == enough {
            break;
        }
    }
    let count = if longest < LEAST_MATCH { 0 } else { longest.min(most) };
    // A match that runs into the end of the text is a loop, which would go on.
    tokens[follower..].iter().copied().cycle().take(count).collect()
}

#[test]
fn a_guess_is_what_followed_the_longest_match() {
    assert_eq!(guess(&[1, 2, 3, 4, 5, 6, 7, 8, 0, 2, 3, 4, 9, 1, 2, 3, 4], 15), [5, 6, 7, 8]);
    assert_eq!(guess(&[1, 2, 1, 2, 1, 2], 3), [1, 2, 1]);
    assert!(guess(&[1, 2, 3, 1, 2], 15).is_empty() && guess(&[], 15).is_empty());
}

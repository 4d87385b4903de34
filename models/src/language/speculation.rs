//! Speculative decoding by prompt lookup: guesses the next tokens from an earlier occurrence of the latest tokens.
//!
//! One step verifies all guesses at once. A small step spends most of its time reading the weights, so a correct guess
//! is almost free.

/// The minimum length of a match. Shorter matches predict the next token too seldom to be worthwhile.
const LEAST_MATCH: usize = 3;

/// Finds the longest earlier match of the end of `tokens`, and returns the tokens that followed it. A longer match is
/// more reliable, so it guesses as many tokens as matched, up to `most`.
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
    // If the guess runs past the end of the text, the text is repeating itself, so continue the cycle.
    tokens[follower..].iter().copied().cycle().take(count).collect()
}

#[test]
fn a_guess_is_what_followed_the_longest_match() {
    assert_eq!(guess(&[1, 2, 3, 4, 5, 6, 7, 8, 0, 2, 3, 4, 9, 1, 2, 3, 4], 15), [5, 6, 7, 8]);
    assert_eq!(guess(&[1, 2, 1, 2, 1, 2], 3), [1, 2, 1]);
    assert!(guess(&[1, 2, 3, 1, 2], 15).is_empty() && guess(&[], 15).is_empty());
}

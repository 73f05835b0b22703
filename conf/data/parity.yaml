# @package task
# State tracking at its simplest: is the count of ones so far odd or even?
name: state_tracking
items: 2

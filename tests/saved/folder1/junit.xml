<?xml version="1.0" encoding="utf-8"?>
<testsuites name="opcheck" tests="2" failures="1" errors="0" skipped="1">
  <testsuite name="opcheck" tests="1" failures="1" errors="0" skipped="0">
    <testcase classname="opcheck" name="verdict">
      <failure message="FAILED: nothing was checked on own: no case was conclusive">FAILED: nothing was checked on own: no case was conclusive</failure>
    </testcase>
  </testsuite>
  <testsuite name="own" tests="1" failures="0" errors="0" skipped="1">
    <testcase classname="own.relu" name="relu[float32]">
      <skipped message="nothing was checked: 2 unsupported" />
    </testcase>
  </testsuite>
</testsuites>
